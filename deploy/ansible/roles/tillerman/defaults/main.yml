# Any of controller, agent and heartbeat.
tillerman_services: []
# On the control node: what `deploy/install --download` filled, and this host's folder from `tillerman init`.
tillerman_wheels: "{{ playbook_dir }}/wheels"
tillerman_files: "{{ playbook_dir }}/tillerman/{{ inventory_hostname_short }}"
tillerman_controller_files: "{{ playbook_dir }}/tillerman/controller"
