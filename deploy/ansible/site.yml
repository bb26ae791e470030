# Give each host its `tillerman_services` in the inventory.
- hosts: all
  become: true
  serial: 1
  roles: [tillerman]
