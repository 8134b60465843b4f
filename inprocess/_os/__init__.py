"""Files, forks, sockets, threads and NUMA: what the rest needs of Linux and the interpreter."""
