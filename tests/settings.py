"""The real settings, in a scratch folder and deaf to the variables of the developer's shell.

TEST_DATABASE_URL runs the suite on that PostgreSQL server, in databases of its own.
"""

import atexit
import os
import shutil
import tempfile

for name in list(os.environ):
    if name.startswith(("WHYWAIT_", "NOMAD_", "CONCOURSE_")) or name in ("DATABASE_URL", "REDIS_URL"):
        del os.environ[name]
os.environ["no_proxy"] = "*"
os.environ["DATABASE_URL"] = os.environ.get("TEST_DATABASE_URL", "")
os.environ["WHYWAIT_DATA_DIR"] = scratch = tempfile.mkdtemp(prefix="whywait-")
atexit.register(shutil.rmtree, scratch, ignore_errors=True)

from dashboard.site.settings import *  # noqa: E402, F403

PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]
WHITENOISE_AUTOREFRESH = True  # Otherwise each test client scans all static files.
