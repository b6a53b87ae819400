"""From a name, a folder or an object in memory to weights that the engine can run."""
