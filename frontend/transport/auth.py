"""Who may call which route."""

from dataclasses import dataclass

from aiohttp import web

from samebit.base.errors import Forbidden, Unauthorized
from samebit.config.keys import Key, Keys


@dataclass(frozen=True)
class Auth:
    """The checks of a request's key, for users' routes and for admin routes."""

    keys: Keys
    on_loopback: bool  # by the address that the server listens on. A proxy makes any client look local

    def check_user(self, http: web.Request) -> None:
        if self.keys.api and not (_has(http, self.keys.api) | _has(http, self.keys.admin)):
            raise Unauthorized("this route needs the server's --api-key, as `Authorization: Bearer KEY`")

    def check_admin(self, http: web.Request) -> None:
        if self.keys.admin is None:
            if self.keys.api is None and not self.on_loopback:
                raise Forbidden("off loopback, this route is closed unless the server has an --admin-api-key")
            if self.keys.api is None and "Origin" in http.headers:  # any web page can make a browser post to loopback
                raise Forbidden("from a browser, this route is closed unless the server has an --admin-api-key")
            self.check_user(http)
        elif not _has(http, self.keys.admin):
            refusal = Forbidden if _has(http, self.keys.api) else Unauthorized
            raise refusal("this route needs the server's --admin-api-key, as `Authorization: Bearer KEY`")


def _has(http: web.Request, key: Key | None) -> bool:
    scheme, _, text = http.headers.get("Authorization", "").partition(" ")
    return key is not None and scheme.lower() == "bearer" and key.matches(text)
