"""The site of a test that calls one of the tool's parts directly."""

import os
from dataclasses import replace

from vllm_kiln._util.cache import find_cache
from vllm_kiln._util.platforms import parse_platform
from vllm_kiln._util.progress import Progress
from vllm_kiln.locking.device_locks import Locker
from vllm_kiln.site.site import open_site


def this_site(listener=None, **settings):
    site = open_site(os.environ, Progress(listener))
    return replace(site, settings=replace(site.settings, **settings))


def cache_folder(*parts):
    folder = find_cache(os.environ).root.joinpath(*parts)
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def locker(device, platform="amd64", listener=None):
    return Locker(device, parse_platform(platform), this_site(listener))
