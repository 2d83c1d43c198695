"""`SubnetworkSearch`: finding the part of a pretrained network that a set of images needs."""
