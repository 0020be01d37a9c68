"""The grammars' workers without their processes, so that a test decides when each reply comes."""

import functools

from samebit.base.errors import InvalidRequest
from samebit.scheduler.grammar.interface import Follow, Refusal
from samebit.scheduler.grammar.parser import compile_grammar, consume, load_tokens, next_mask

_load_tokens = functools.cache(load_tokens)


class LocalWorkers:
    """Grammars compile between steps, unless they are `held`. A mask comes at once, unless `late` says otherwise."""

    def __init__(self):
        self.held = False
        self.late = lambda worker: False
        self.open = set()
        self.orders = []

    def __call__(self, tokenizer_json, vocab_size, limits):
        self._vocabulary = tokenizer_json, vocab_size
        return self

    def fork(self, order, parent=None):
        self.orders.append(order)
        return LocalWorker(self, order, parent)

    def compile(self, text):
        parser = compile_grammar(text, _load_tokens(*self._vocabulary))
        return parser, next_mask(parser)

    def run(self):
        for worker in self.open if not self.held else ():
            worker.may_compile = True

    def close(self):
        pass


class LocalWorker:
    def __init__(self, workers, order, parent):
        self.order, self.may_compile = order, False
        self._workers, self._token = workers, None
        self.follows = isinstance(order, Follow)
        if self.follows:
            self.parser, self._unreplayed = parent.parser.deep_copy(), list(order.tokens)
        workers.open.add(self)

    def fork(self, order):
        return self._workers.fork(order, self)

    def send(self, token):
        assert self._token is None
        self._token = token

    def receive(self, timeout):
        try:
            if not self.follows and self.may_compile:
                self.parser, first = self._workers.compile(self.order.grammar)
                return type(first)(first.bits, first.may_end)  # with no time, which would make a test's steps vary
            if self._token is not None and not self._workers.late(self):
                while self._unreplayed:
                    consume(self.parser, self._unreplayed.pop(0))
                mask, self._token = next_mask(self.parser, self._token), None
                return type(mask)(mask.bits, mask.may_end)
        except InvalidRequest as error:
            return Refusal(str(error), error.param)
        return None

    def close(self):
        self._workers.open.remove(self)
