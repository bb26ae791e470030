- name: Make the folder for the settings
  ansible.builtin.file:
    path: /etc/tillerman
    state: directory
    mode: "0755"

- name: Install tillerman
  ansible.builtin.include_tasks: install.yml
  when: tillerman_services | intersect(['controller', 'agent']) | length > 0

- name: Set up each daemon
  ansible.builtin.include_tasks: daemon.yml
  loop: "{{ ['controller', 'agent'] | select('in', tillerman_services) }}"
  loop_control:
    loop_var: daemon

- name: Set up pt-heartbeat
  ansible.builtin.include_tasks: heartbeat.yml
  when: "'heartbeat' in tillerman_services"
