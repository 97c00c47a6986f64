"""The dry run of a script that has a Fabric loop of its own."""
