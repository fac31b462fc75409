"""The five mechanisms that every feature is built from: journal, scheduler, ledger, events and middleware."""
