"""From names, configs and recipes to goals. What a name or a table means is up to its adapter."""
