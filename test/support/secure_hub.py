"""Serves a folder as hf://tests/sample over TLS on loopback, and prints the endpoint.

python3 -m support.secure_hub CERTIFICATE KEY FOLDER
"""

import signal
import ssl
import sys
from pathlib import Path

from support.hub import Hub

certificate, key, folder = sys.argv[1:]
context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain(certificate, key)
hub = Hub(mirror=True, tls=context)
hub.publish("tests/sample", Path(folder))
print(hub.endpoint, flush=True)
signal.pause()
