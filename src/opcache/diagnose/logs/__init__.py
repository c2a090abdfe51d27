"""Find the cause in a log. The steps are `reading`, `scanning`, `sightings` in their `context`, and `judging`."""
