"""The four phases, in order: map, plan, pack, ledger."""
