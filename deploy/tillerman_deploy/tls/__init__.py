"""`tillerman tls`: the private authority, its certificates, and the settings that use them."""
