"""What a job starts in place of a tool: main.py PROGRAM [ARGUMENT...]. Its Python may have another opcache, or none."""

import sys

if __name__ == "__main__":
    sys.path[0] = __file__.rsplit("/", 5)[0]
    from opcache import loader

    del sys.path[0]
    from opcache.loader.watch.serve import main

    sys.exit(main(loader.saved, sys.argv[1], sys.argv[2:]))
