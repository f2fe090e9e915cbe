"""The architecture of each of AMD's products, and how to find a product's name in text.

A product's key is its name in lower case, without spaces, and without the maker and the brand.
The key of "AMD Radeon RX 7900 XTX" is `7900xtx`.
"""

import re

from heurcache._runtime.text import pattern

# The keys of each architecture's products. `key:N` means that each GPU that the driver shows has
# N compute units, as AMD counts them. The code names of chips, the names of series and NVIDIA's
# products each cover several sizes, so they have no count.
_KEYS_BY_ARCH = {
    "gfx1250": "mi455x",
    "gfx950": "mi355x:256 mi355:256 mi350x:256 mi350p mi350 cdna4",
    "gfx942": "mi325x:304 mi325:304 mi300x:304 mi300a:228 mi308x:80 mi308:80 mi300 aquavanjaram"
    " cdna3",
    "gfx90a": "mi250x:110 mi250:104 mi210:104 mi200 aldebaran cdna2",
    "gfx908": "mi100:120 arcturus cdna1",
    "gfx906": "mi60:64 mi50:60 vii:60 vegaii:64 vega20",
    "gfx904": "provega16:16 provega20:20 vega12",
    "gfx900": "mi25:64 mi25x2:64 vega64:64 vega64x:64 vega56:56 vega48:48 vegafrontier:64 vegafe:64"
    " wx9100:64 wx8200:56 ssg:64 v340:56 v340l:56 v320:56 vega10 rxvega",
    "gfx902": "vega3 vega6 vega8 vega9 vega11 vega10graphics raven ravenridge picasso",
    "gfx90c": "vega5 vega7 renoir lucienne cezanne barcelo",
    "gfx803": "mi8:64 mi6:36 vegam",
    "gfx1010": "5700xt:40 5700xtb:40 5700:36 5700b:36 5700m:36 5600xt:36 5600m:36 5600:32"
    " w5700:36 w5700x:40 navi10",
    "gfx1011": "v520:36 pro5600m:40 navi12",
    "gfx1012": "5500xt:22 5500xtb:22 5500:22 5500m 5300 5300xt 5300m w5500:22 w5500m:22 w5500x:24"
    " w5300m navi14",
    "gfx1013": "bc250 cyanskillfish",
    "gfx1030": "6950xt:80 6900xt:80 6800xt:72 6800:60 w6900x:80 w6800:60 w6800x:60 v620:72 6900"
    " 6950 navi21 siennacichlid",
    "gfx1031": "6750xt:40 6700xt:40 6700:36 6850mxt:40 6800m:40 6700m:36 6750gre 6750 navi22"
    " navyflounder",
    "gfx1032": "6650xt:32 6600xt:32 6600:28 6600le:28 6800s:32 6700s:28 6600s:28 6650mxt:32"
    " 6650m:28 6600m:28 w6600:28 w6600m:28 w6600x:32 6650 navi23 dimgreycavefish",
    "gfx1033": "vangogh steamdeck customgpu0405 customgpu0932",
    "gfx1034": "6500xt:16 6500 6500m:16 6550m:16 6550s:16 6450m:12 6400:12 6300:12 6300m:12"
    " w6400:12 w6500m:16 w6300:12 w6300m:12 navi24 beigegoby",
    "gfx1035": "680m:12 660m:6 rembrandt yellowcarp",
    "gfx1036": "610m:2 raphael graniteridge",
    "gfx1100": "7900xtx:96 7900xt:84 7900gre:80 7900m:72 w7900:96 w7900d:96 w7900ds:96 w7800:70"
    " 7900 navi31",
    "gfx1101": "7800xt:60 7800m:60 7700xt:54 7700:40 w7700:48 v710:54 7800 navi32",
    "gfx1102": "7600xt:32 7600:32 7650gre:32 7700s:32 7600mxt:32 7600m:28 7600s:28 7400:28"
    " w7600:32 w7500:28 w7400:28 navi33",
    "gfx1103": "780m:12 760m:8 740m:4 z1extreme:12 7840u:12 7840hs:12 7940hs:12 8840u:12 8845hs:12"
    " 8945hs:12 8700g:12 8600g:8 phoenix phoenix1 phoenix2 hawkpoint hawkpoint1",
    "gfx1150": "890m:16 880m:12 hx370:16 hx375:16 ai9365:12 strixpoint",
    "gfx1151": "8060s:40 8050s:32 8040s:16 max395:40 max390:32 max385:32 max380:16 strixhalo",
    "gfx1152": "860m:8 840m:4 ai7350:8 ai5340:4 krackan krackanpoint",
    "gfx1153": "820m:2",
    "gfx1200": "9060xt:32 9060:28 navi44",
    "gfx1201": "9070xt:64 9070:56 9070gre:48 r9700:64 r9700s:64 r9600d:48 navi48",
    # NVIDIA's other products are in `gpus`, with their limits.
    "sm100": "b100",
    "sm110": "thor",
    "sm87": "orin orinnvgpu",
}

# Each product's architecture and compute units, or 0 if it has no single count, by its key.
PRODUCTS = {
    name: (arch, int(units or 0))
    for arch, listed in _KEYS_BY_ARCH.items()
    for name, units in re.findall(r"(\w+):?([0-9]*)", listed)
}

# The architectures of GPUs that are integrated in a processor. The MI300A is integrated too, but it
# is left out because no other GPU in its machine should be preferred to it.
INTEGRATED = pattern("gfx(?:90[29c]|1013|103[3567]|1103|115.)")

# The words that name a maker.
_MAKER_WORD = pattern("amd|radeon|ryzen|tm")
# The words around a product's name that do not change which GPU it is.
_FILLER_WORD = pattern(
    r"amd|ati|instinct|radeon|pro|rx|ryzen|ai|nvidia|tesla|accelerator|gpu|graphics|series|tm|r"
    r"|oam|vf|hf|mxgpu|apu|pcie|nvl|sxm[0-9]?|hbm[0-9]e?|[0-9]+gb|edition|duo|dual|slot|lp"
)
# A maker or a brand that is written with no space after it, as in `rx7900`.
_UNSPACED_BRAND = pattern(r"\b(amd|instinct|radeon|rx|pro)(?=mi[0-9]|rx|pro|vega|vii|[rvw]?[0-9])")
# Processors, older Radeons and other makers' GPUs that have the same number as a newer Radeon.
_NAMESAKE = pattern(
    r"\b(?:ryzen\W*(?:tm\W*)?[3579] (?:pro )?|hd ?|i[3579]-"
    r"|(?:gtx?|geforce|quadro|firepro) \D{0,8})[0-9]{3,4}(?: ?xt|m)?\b"
)


def without_namesakes(text: str) -> str:
    """Remove from lower-case text the names that could be mistaken for a Radeon's."""
    return _NAMESAKE.sub(" ", text)


def product_words(text: str) -> list[str]:
    """Split lower-case text into the words of which products' names are made."""
    return re.findall("[a-z0-9]+", _UNSPACED_BRAND.sub(r"\1 ", text.replace("_", " ")))


def product_key(words: list[str]) -> str:
    """Return the key that the product with this name would have in `PRODUCTS`."""
    # A few keys keep the brand, because it tells a "Radeon Pro Vega 20" from a "Vega 20".
    with_brand = "".join(word for word in words if not _MAKER_WORD.fullmatch(word))
    if with_brand in PRODUCTS:
        return with_brand
    return "".join(word for word in words if not _FILLER_WORD.fullmatch(word))
