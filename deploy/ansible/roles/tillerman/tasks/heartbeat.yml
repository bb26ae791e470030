- name: Install pt-heartbeat
  ansible.builtin.package:
    name: percona-toolkit

- name: Copy its settings, login and unit
  ansible.builtin.copy:
    src: "{{ tillerman_files }}/{{ item | basename }}"
    dest: "{{ item }}"
    mode: "{{ '0600' if item.endswith('.cnf') else '0644' }}"
  loop:
    - /etc/tillerman/heartbeat.conf
    - /etc/tillerman/heartbeat.cnf
    - /etc/systemd/system/tillerman-heartbeat.service
  diff: false
  register: tillerman_heartbeat

- name: Run pt-heartbeat
  ansible.builtin.systemd:
    name: tillerman-heartbeat
    enabled: true
    daemon_reload: "{{ tillerman_heartbeat.changed }}"
    state: "{{ 'restarted' if tillerman_heartbeat.changed else 'started' }}"
