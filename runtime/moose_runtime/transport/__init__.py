"""How hosts reach each other.

`channel.py` is the interface that runs use. `grpc/` and `direct/` implement it, and only `dialer.py` and `acceptor.py`
choose between the two. `tls/` says who is at the other end, and `mqtt.py` carries jobs.
"""
