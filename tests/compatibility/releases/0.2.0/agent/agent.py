import os
import sys
import urllib.request

method, path = sys.stdin.read().split()
body = b'{"notify": true}' if method == "POST" else None
url = f"{os.environ['PROCTOR_URL']}/api{path}"
request = urllib.request.Request(url, body, {"Content-Type": "application/json"}, method=method)
print(urllib.request.urlopen(request).read().decode())
