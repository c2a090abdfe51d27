"""The nouns: request, key, target, build, verdict, goal and event. They are immutable values, with no I/O."""
