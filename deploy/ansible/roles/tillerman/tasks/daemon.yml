- name: Find the files of the {{ daemon }}
  ansible.builtin.set_fact:
    tillerman_from: "{{ tillerman_controller_files if daemon == 'controller' else tillerman_files }}"

- name: Copy the credentials of the {{ daemon }}
  ansible.builtin.copy:
    src: "{{ tillerman_from }}/{{ daemon }}.credentials/"
    dest: /etc/tillerman/{{ daemon }}.credentials/
    mode: "0600"
  no_log: true
  register: tillerman_credentials

# `doctor --fix` and `lossless` add to the record on the host, so that copy is the one that counts.
- name: Copy the record of the adoption
  ansible.builtin.copy:
    src: "{{ item }}"
    dest: /etc/tillerman/{{ item | basename }}
    mode: "0644"
    force: false
  loop: "{{ query('ansible.builtin.fileglob', tillerman_from ~ '/*.adoption.json') }}"

# The authority's key stays on the control node, where `tillerman tls renew` needs it.
- name: Copy the certificates of the {{ daemon }}
  ansible.builtin.copy:
    src: "{{ item }}"
    dest: /etc/tillerman/{{ item | basename }}
    mode: "0644"
  loop: "{{ query('ansible.builtin.fileglob', tillerman_from ~ '/*.pem') }}"
  register: tillerman_certificates

- name: Copy the settings of the {{ daemon }}
  ansible.builtin.copy:
    src: "{{ tillerman_from }}/{{ daemon }}.toml"
    dest: /etc/tillerman/{{ daemon }}.toml
    group: tillerman
    mode: "0640"
    validate: /usr/local/bin/tillerman config check %s --as /etc/tillerman/{{ daemon }}.toml
  register: tillerman_settings

# systemd reads the credentials only at a start.
- name: Run the {{ daemon }}
  ansible.builtin.systemd:
    name: tillerman-{{ daemon }}
    enabled: true
    state: "{{ 'restarted' if tillerman_credentials.changed else 'reloaded' if tillerman_settings.changed or tillerman_certificates.changed else 'started' }}"
