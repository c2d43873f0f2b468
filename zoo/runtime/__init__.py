"""The process and its surroundings: hosts, the mesh, the terminal and the Hub."""
