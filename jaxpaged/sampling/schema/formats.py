"""The formats of strings, as JSON Schema and pydantic name them."""

from jaxpaged.sampling.schema.references import Node, part

_BUILT_IN = {"date-time", "time", "date", "duration", "email", "hostname"}
_BUILT_IN |= {"ipv4", "ipv6", "uuid", "uri"}
# No pattern can express these, so they are left for llguidance to refuse.
_IRREGULAR = ("regex", "json-string")
_PLAIN_FORMS = {"iri": "uri", "multi-host-uri": "uri", "idn-hostname": "hostname"}
_PLAIN_FORMS |= {"idn-email": "email", "name-email": "email"}

_HEX, _OCTET = "[0-9a-fA-F]", "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_IPV4, _GROUP = rf"({_OCTET}\.){{3}}{_OCTET}", _HEX + "{1,4}"
_PREFIX_4, _PREFIX_6 = "/(3[0-2]|[12]?[0-9])", "/(12[0-8]|1[01][0-9]|[1-9]?[0-9])"
_FOURTH = "(0[48]|[2468][048]|[13579][26])"
_DAYS = "(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_DATE = f"([1-9][0-9]{{3}}-({_DAYS})|([1-9][0-9]{_FOURTH}|{_FOURTH}00)-02-29)"
_HOUR = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_HOUR}:[0-5][0-9](\.[0-9]+)?(Z|[+-]{_HOUR})"
_POINTER = "(/([^/~]|~[01])*)*"
_URL_CHARACTER = "([A-Za-z0-9._~!$&'()*+,;=-]|%[0-9A-F]{2})"
_URL_END = rf"(\?({_URL_CHARACTER}|[/:?])*)?(#({_URL_CHARACTER}|[/:?])*)?"
_URL = (
    f"([a-z][a-z0-9+.-]*://[A-Za-z0-9.-]+(:[0-9]+)?|{_URL_CHARACTER}*)"
    f"(/{_URL_CHARACTER}+)*/?{_URL_END}"
)


def _groups(least: int, most: int) -> str:
    return f"({_GROUP}(:{_GROUP}){{{least - 1},{most - 1}}})" if most else "()"


def _ipv6() -> str:
    short = (f"{_groups(x, x)}::{_groups(1, 7 - x)}?" for x in range(8))
    return f"({'|'.join([_groups(8, 8), *short])})"


def _ipv6_network() -> str:
    """Returns a pattern for networks with no bit set past the prefix, and those zeros as ``::``."""
    options = [f"{_ipv6()}/128"]
    for prefix in range(128):
        whole, bits = divmod(prefix, 16)
        free, last = divmod(bits, 4)
        digit = "".join(f"{x:x}" for x in range(0, 16, 16 >> last))
        split = f"{_HEX}{{0,{free}}}[{digit}]{'0' * (3 - free)}"
        longest = f"({_GROUP}:){{{whole}}}{split}{'::' if whole < 7 else ''}"
        options.append(f"({_groups(1, whole)}?::|{longest})/{prefix}")
    return "|".join(options)


def _ipv4_network() -> str:
    """Returns a pattern for networks with no bit set past the prefix."""
    options = [f"{_IPV4}/32"]
    for prefix in range(32):
        whole, bits = divmod(prefix, 8)
        split = "|".join(map(str, range(0, 256, 256 >> bits)))
        options.append(r"\.".join([_OCTET] * whole + [f"({split})"] + ["0"] * (3 - whole)))
        options[-1] += f"/{prefix}"
    return "|".join(options)


def _uuid(version: str, variant: str) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


def _base64(digit: str) -> str:
    return f"({digit}{{4}})*({digit}{{2}}==|{digit}{{3}}=)?"


# Whatever matches a pattern has that format. llguidance's own formats are here for use in keys.
_PATTERNS = {
    **{f"uuid{version}": _uuid(version, "[89abAB]") for version in "1345678"},
    **{"uuid": _uuid(_HEX, _HEX), "date": _DATE, "time": _TIME, "date-time": f"{_DATE}T{_TIME}"},
    **{"base64": _base64("[A-Za-z0-9+/]"), "base64url": _base64("[A-Za-z0-9_-]")},
    **{"ipv4": _IPV4, "ipv6": _ipv6(), "ipvanyaddress": f"{_IPV4}|{_ipv6()}"},
    **{"ipv4interface": _IPV4 + _PREFIX_4, "ipv6interface": _ipv6() + _PREFIX_6},
    **{"json-pointer": _POINTER, "relative-json-pointer": f"(0|[1-9][0-9]*)(#|{_POINTER})"},
    **{"uri-reference": _URL, "iri-reference": _URL},
    "ipvanyinterface": f"{_IPV4}{_PREFIX_4}|{_ipv6()}{_PREFIX_6}",
    "ipv4network": _ipv4_network(),
    "ipv6network": _ipv6_network(),
    "ipvanynetwork": f"{_ipv4_network()}|{_ipv6_network()}",
    "fraction": "-?[0-9]+(/[1-9][0-9]*)?",
}


def pattern_of(name: str) -> str | None:
    if name == "zoneinfo":
        import zoneinfo

        zones = "|".join(sorted(zoneinfo.available_timezones())).replace("+", r"\+")
        return f"^({zones or 'UTC'})$"
    return f"^({_PATTERNS[name]})$" if name in _PATTERNS else None


def restricts(name: str) -> bool:
    """Returns whether a format rules out any string. ``path`` and ``password`` do not."""
    return name in (*_BUILT_IN, *_IRREGULAR, *_PLAIN_FORMS) or pattern_of(name) is not None


def rewrite_format(node: Node) -> None:
    name = part(node, "format", str)
    if name in _PLAIN_FORMS:
        node["format"] = _PLAIN_FORMS[name]
    elif name and name not in (*_BUILT_IN, *_IRREGULAR):
        del node["format"]
        if pattern := pattern_of(name):
            node["allOf"] = [*part(node, "allOf", list), {"pattern": pattern}]
