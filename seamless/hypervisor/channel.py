"""The agent's virtio-serial channel in a libvirt domain."""

from xml.etree import ElementTree

import libvirt

from seamless.protocol.guest import CHANNEL_NAME

# Without a path, libvirt puts the socket in the domain's own directory, which AppArmor and SELinux let QEMU use.
CHANNEL_XML = f"<channel type='unix'><source mode='bind'/><target type='virtio' name='{CHANNEL_NAME}'/></channel>"


def add_channel(domain: libvirt.virDomain) -> tuple[bool, str | None]:
    """Whether anything changed, and why the running VM cannot have the channel before a restart, if so."""
    changed = False
    if domain.isPersistent() and _channel(domain.XMLDesc(libvirt.VIR_DOMAIN_XML_INACTIVE)) is None:
        domain.attachDeviceFlags(CHANNEL_XML, libvirt.VIR_DOMAIN_AFFECT_CONFIG)  # libvirt adds the controller.
        changed = True
    live = domain.XMLDesc(0)
    if not domain.isActive() or _channel(live) is not None:
        return changed, None
    if ElementTree.fromstring(live).find("devices/controller[@type='virtio-serial']") is None:
        return changed, "it has no virtio-serial controller"
    try:
        domain.attachDeviceFlags(CHANNEL_XML, libvirt.VIR_DOMAIN_AFFECT_LIVE)
    except libvirt.libvirtError as error:
        return changed, str(error)
    return True, None


def remove_channel(domain: libvirt.virDomain) -> tuple[bool, str | None]:
    """Whether anything changed, and why the running VM keeps the channel until a restart, if so."""
    stored = _channel(domain.XMLDesc(libvirt.VIR_DOMAIN_XML_INACTIVE)) if domain.isPersistent() else None
    if stored is not None:
        domain.detachDeviceFlags(stored, libvirt.VIR_DOMAIN_AFFECT_CONFIG)
    live = _channel(domain.XMLDesc(0)) if domain.isActive() else None
    if live is not None:
        try:
            domain.detachDeviceFlags(live, libvirt.VIR_DOMAIN_AFFECT_LIVE)
        except libvirt.libvirtError as error:
            return stored is not None, str(error)
    return stored is not None or live is not None, None


def _channel(domain_xml: str) -> str | None:
    element = ElementTree.fromstring(domain_xml).find(f"devices/channel/target[@name='{CHANNEL_NAME}']/..")
    return None if element is None else ElementTree.tostring(element, encoding="unicode")
