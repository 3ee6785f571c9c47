"""The code that runs in the user's interpreter: Python 3.9 or later, standard library only.

    trainer <-> judge <-----> candidate
                  |               ^
                  +-> fork server +  forks, watches and kills

The candidate is the process that runs a response's code. The judge holds the tests and decides. The
fork server is forked before the judge has read anything, so a candidate, which is a copy of the
fork server, has no expected value anywhere in its memory.
"""
