"""The vendor's guide installs a package of this name. Its layers are untested, so no job may import it."""

raise RuntimeError("the vendor's paddle_xpu was imported")
