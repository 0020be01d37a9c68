"""The ring across hosts: with --role, each of its three processes is a server of its own."""
