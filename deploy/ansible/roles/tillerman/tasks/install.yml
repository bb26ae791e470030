- name: Install what it needs of the system
  ansible.builtin.package:
    name: [python3-venv, iproute2]

- name: List the wheels that the host has
  ansible.builtin.find:
    paths: /var/cache/tillerman
  register: tillerman_cached

- name: Remove the wheels of another version
  ansible.builtin.file:
    path: "{{ item }}"
    state: absent
  loop: "{{ tillerman_cached.files | map(attribute='path') }}"
  when: (tillerman_wheels ~ '/' ~ item | basename) is not exists

- name: Copy the wheels
  ansible.builtin.copy:
    src: "{{ tillerman_wheels }}/"
    dest: /var/cache/tillerman/
    mode: "0644"

- name: Install or upgrade
  ansible.builtin.command: sh /var/cache/tillerman/install --wheels /var/cache/tillerman
  register: tillerman_installer
  changed_when: "'Nothing changed' not in tillerman_installer.stdout"
