entries:
  - { key: shop, kind: site }
  - { key: blog, kind: site }
