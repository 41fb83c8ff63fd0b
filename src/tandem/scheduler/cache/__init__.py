"""The prefix cache: KV pages, the radix tree, and snapshots of recurrent state."""
