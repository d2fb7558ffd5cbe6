from vllm.platforms.interface import Platform, PlatformEnum


class VaccPlatform(Platform):
    _enum = PlatformEnum.OOT
    device_name = "vacc"
    device_type = "cpu"
