"""`sonic bench alignment`: what irregular sizes cost, beside Sonic's repair of them."""
