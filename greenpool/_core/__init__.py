"""The state machine: slots, their queue, the cap, and a pool's share of one hub."""
