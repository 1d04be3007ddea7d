title: The shop
