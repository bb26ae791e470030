"""What goes wrong in the modelled world, and what people do there."""

import contextlib
from functools import partial

from pydantic import SecretStr

from tests.simulation.servers import PERSON
from tests.simulation.world import FAILURE_TIMEOUT
from tillerman_controller.cluster import members, requests
from tillerman_controller.model.operation import Request
from tillerman_controller.replication.decide import rewinds
from tillerman_controller.store.interface import Deposed
from tillerman_core.errors import Refused
from tillerman_core.gtid import EMPTY
from tillerman_service.tasks import now


class Faults:
    def __init__(self, world, by_people=True):
        """Without `by_people`, only machines fail, and nobody mends anything."""
        self.world, self.dice, self.by_people = world, world.dice, by_people
        self.over = self.for_good = False
        self.by_hand, self.visits = None, 0

    def for_a_while(self, undo):
        if self.for_good:
            return
        self.world.later(
            FAILURE_TIMEOUT * self.dice.choice((0.1, 0.5, 1.2, 1.5, 3, 6)) * (0.5 + self.dice.random()), undo
        )

    def strike(self):
        world, dice = self.world, self.dice
        primary = world.primary
        replica = dice.choice([server for server in world.servers.values() if server is not primary])
        faults = self._of_one_server(primary, replica)
        if not self.for_good:
            faults += self._that_pass(primary, replica) + self._of_people(primary, replica) * self.by_people
        [(_, fault, *arguments)] = dice.choices(faults, [weight for weight, *_ in faults])
        world.tell(f"{fault.__name__} {arguments}")
        fault(*arguments)

    def _of_one_server(self, primary, replica):
        """A whole cluster has to get over any one of these, even if it lasts."""
        everyone = ["ctl", "proxy", *self.world.servers]
        replicas = [name for name in self.world.servers if name != primary.name]
        return [
            (6, self.crash, primary),
            (3, self.freeze, primary),
            (5, self.cut, primary.name, everyone),
            (2, self.cut, primary.name, replicas),
            (2, self.deafen, primary.name, replicas),
            (2, self.hang_disk, primary),
            (2, self.cut, primary.name, ["proxy"]),
            (4, self.crash, replica),
            (1, self.freeze, replica),
            (3, self.cut, replica.name, ["ctl"]),
            (4, self.cut, replica.name, [primary.name]),
            (1, self.deafen, primary.name, [replica.name]),
            (1, self.cut, replica.name, everyone),
            (1, self.cut, replica.name, ["proxy"]),
            (2, self.block_applier, replica),
        ]

    def _that_pass(self, primary, replica):
        replicas = [name for name in self.world.servers if name != primary.name]
        return [
            (4, self.flap, primary.name, replicas),
            (1, self.cut, primary.name, ["ctl"]),
            (4, self.slow_down, replica),
            (2, self.kill_controller),
            (1, self.cut, "ctl", ["proxy", *self.world.servers]),
            (1, self.cut, "ctl", ["proxy"]),
            (2, self.deafen, "ctl", [self.dice.choice((primary, replica)).name]),
            (1, self.send_large_transaction, primary),
        ]

    def _of_people(self, primary, replica):
        return [
            (1, self.fill_disk, primary),
            (1, self.turn_semi_sync_off, primary),
            (5, self.lose_the_only_holder, replica),
            (2, self.plant_errant, replica),
            (4, self.ask, "switchover", replica.name),
            (1, self.ask, "failover", None),
            (1, self.ask, "rebuild", replica.name),
            (1, self.maintain, replica.name),
            (1, self.cancel),
            (1, self.close_binlog, primary),
            (1, self.reset_binlogs, primary),
            (2, self.drop_relay_logs_unseen),
            (1, self.block_read_only, primary),
            (2, self.lock_for_backup, replica),
            (1, self.open_temporary_table, primary),
            (1, self.seed_by_hand, replica),
            (1, self.maintain, primary.name),
            (1, self.rotate_password),
            (2, self.promote_by_hand),
        ]

    def on_step(self):
        """Each step of an operation is a moment for bad luck."""
        luck = 1 if self.over else self.dice.random()
        if luck < 0.08:
            self.world.tell("kill_controller")
            self.kill_controller()
        elif luck < 0.16:
            self.strike()
        elif luck < (0.6 if self.world.stored.operation.steps[-1].name == "revoke" else 0.24):
            self.world.tell("mend every link")
            self.world.cuts.clear()

    def on_new_proof(self):
        """If the controller has just believed something too soon, now is when it shows."""
        if not self.over and self.dice.random() < 0.2:
            self.world.tell("crash the primary")
            self.crash(self.world.primary)

    def slow_down(self, server):
        server.slow = True
        self.world.later(FAILURE_TIMEOUT * 8, partial(setattr, server, "slow", False))

    def lose_the_only_holder(self, holder):
        for server in self.world.servers.values():
            if server not in (holder, self.world.primary):
                self.slow_down(server)
        self.block_applier(holder)
        ways = [
            partial(self.maintain, holder.name),
            partial(self.crash, holder),
            partial(self.cut, holder.name, ["ctl"]),
        ]
        self.world.later(FAILURE_TIMEOUT / 2, self.dice.choice(ways))

    def crash(self, server):
        server.crash()
        self.for_a_while(server.start)

    def freeze(self, server):
        server.frozen = True
        self.for_a_while(partial(setattr, server, "frozen", False))

    def cut(self, name, others):
        pairs = {frozenset((name, other)) for other in others if other != name}
        self.world.cuts |= pairs
        self.for_a_while(partial(self.world.cuts.difference_update, pairs))

    def deafen(self, name, others):
        """What it sends still arrives, until TCP waits for an answer. From then on that is a cut like any other."""
        pairs = {(other, name) for other in others}
        self.world.one_way_cuts |= pairs
        self.world.later(FAILURE_TIMEOUT / 4, partial(self.cut, name, others))
        self.world.later(FAILURE_TIMEOUT / 4, partial(self.world.one_way_cuts.difference_update, pairs))

    def flap(self, name, replicas):
        """The primary is back for its replicas just as the controller gives up on it."""
        pairs = {frozenset((name, other)) for other in ["ctl", "proxy", *replicas]}
        self.world.cuts |= pairs
        mended = {frozenset((name, other)) for other in replicas}
        self.world.later(
            FAILURE_TIMEOUT * self.dice.uniform(1.05, 1.3), partial(self.world.cuts.difference_update, mended)
        )
        self.world.later(FAILURE_TIMEOUT * 3, partial(self.world.cuts.difference_update, pairs))

    def block_applier(self, server):
        server.blocked = True
        self.for_a_while(partial(setattr, server, "blocked", False))

    def fill_disk(self, server):
        server.disk_full = True
        self.world.later(FAILURE_TIMEOUT * 1.3, partial(self.ask, "failover", None))
        self.world.later(FAILURE_TIMEOUT * self.dice.choice((1, 4)), partial(setattr, server, "disk_full", False))

    def hang_disk(self, server):
        server.disk_full = True
        self.for_a_while(partial(setattr, server, "disk_full", False))

    def turn_semi_sync_off(self, server):
        if server.running and server.source_on and self.world.stored.protection.protected:
            server.tampered_with = True
            server.stop_waiting_for_acks()

    def plant_errant(self, server):
        world, operation = self.world, self.world.stored.operation
        # No check can see a write that comes after it, so the candidate is spared at the very end.
        is_spared = (operation and operation.target == server.name) or server is self.by_hand or server.binlog_closed
        if server.running and not server.source_on and not is_spared:
            is_data = self.dice.random() < 0.5
            world.planted.append(
                (server, server.commit("app" if is_data else "flush", row=next(world.rows) if is_data else None))
            )

    def close_binlog(self, server):
        if self.world.flavor == "mariadb" and server.running and not (server.read_only or server.waiting):
            proven = {name for name, acker in self.world.stored.protection.ackers.items() if acker.standing == "proven"}
            self.world.was_told_of_a_next_binlog = any(replica.name in proven for replica in server.close_binlog())

    def reset_binlogs(self, server):
        """On a cluster that is degraded or brand-new, the new numbers could pass the old before a controller looks."""
        stored = self.world.stored
        is_at_work = server.running and not (server.read_only or server.waiting or server.binlog_closed)
        if is_at_work and server.logged.of_origins([server.origin]).size() < 30 and not self.over:
            self.world.later(FAILURE_TIMEOUT, partial(self.reset_binlogs, server))
        elif is_at_work and server.source_on and stored.protection.protected and not (stored.operation or self.over):
            server.restart_binlog(EMPTY)
            server.position_at_reset = server.position

    def drop_relay_logs_unseen(self):
        world, primary = self.world, self.world.primary
        replicas = [server for server in world.servers.values() if server is not primary]

        def restart_replication():
            self.crash(primary)
            for replica in replicas:
                if replica.running and replica.channel and not world.controller:
                    replica.restart_replication()
                replica.blocked = False
            world.start_controller()

        if not world.deposing:
            world.kill_controller()
            for replica in replicas:
                replica.blocked = True
            world.later(FAILURE_TIMEOUT * self.dice.choice((0.2, 2)), restart_replication)

    def block_read_only(self, server):
        """Someone closes a primary that is cut off. That waits for its commits, and they take it back later."""
        boot = server.boot

        def close():
            if server.running and server.boot == boot and server.waiting:
                server.begin_closing(PERSON, now() + 8 * FAILURE_TIMEOUT)
                self.world.later(8 * FAILURE_TIMEOUT, reopen)

        def reopen():
            stored = self.world.stored
            if stored.operation or (server.frozen and server.up):
                self.world.later(FAILURE_TIMEOUT, reopen)
            elif (
                server is self.world.primary
                and server.boot == boot == stored.tenure.opened_boot
                and not stored.history.broken
            ):
                server.read_only = False

        self.cut(server.name, ["ctl", "proxy", *self.world.servers])
        self.world.later(FAILURE_TIMEOUT / 2, close)

    def lock_for_backup(self, server):
        server.backup_lock = True
        self.world.later(FAILURE_TIMEOUT * self.dice.choice((1, 10)), partial(setattr, server, "backup_lock", False))

    def open_temporary_table(self, server):
        if self.world.flavor == "mariadb" and server.running and not server.read_only:
            server.has_temporary_table = True
            self.world.later(FAILURE_TIMEOUT * self.dice.uniform(0, 6), server.drop_temporary_table)

    def seed_by_hand(self, server):
        """As after a restore from a dump: MariaDB's position says how far it is, and its binlog state nothing."""
        stored, channel = self.world.stored, server.channel
        is_clean = server.logged <= self.world.primary.logged and not (stored.operation or stored.history.strangers)
        is_in_step = channel and channel.source is self.world.primary and channel.link and not channel.relay
        if self.world.flavor == "mariadb" and server.running and is_clean and is_in_step:
            server.restart_binlog(EMPTY)
            server.seeded_at = server.position
            server.restart_replication()

    def rotate_password(self):
        world = self.world
        world.password += "!"
        world.settings = world.settings.model_copy(update={"replication_password": SecretStr(world.password)})
        if world.deposing:
            self.depose()
        else:
            world.kill_controller()
            world.start_controller()

    def send_large_transaction(self, server):
        server.sends_large_transaction = True
        self.world.later(FAILURE_TIMEOUT * 6, partial(setattr, server, "sends_large_transaction", False))

    def promote_by_hand(self):
        """With the controller and the primary down, a person opens a replica that has every acknowledged write."""
        world, primary = self.world, self.world.primary

        def promote():
            for server in world.servers.values():
                # Its own transactions count as errant only if a controller has seen them while it was a replica.
                is_clean = all(holder is not server for holder, _ in world.planted)
                is_fit = server.running and server.channel and not server.channel.relay and is_clean
                if (
                    is_fit
                    and world.acknowledged <= server.rows
                    and not (world.controller or self.by_hand or primary.up)
                ):
                    server.disconnect()
                    server.channel, server.read_only, server.tampered_with = None, False, True
                    self.by_hand = server
                    world.tell(f"{server} is promoted by hand")
            world.start_controller()
            world.later(FAILURE_TIMEOUT, self.adopt)

        if not (
            world.deposing or world.stored.operation or world.stored.history.strangers or world.stored.rebuilds.running
        ):
            world.kill_controller()
            primary.crash()
            world.later(FAILURE_TIMEOUT / 2, promote)
            world.later(FAILURE_TIMEOUT * self.dice.choice((1, 6)), primary.start)

    def adopt(self, tries=5):
        """If it keeps being refused, the person closes the server again."""
        world, server = self.world, self.by_hand
        if server is None or server is world.primary or server.read_only:
            self.by_hand = None
        elif tries and world.acknowledged <= server.rows:
            request = Request(by="dba", to=server.name, accept_data_loss=tries < 4)
            self.request(lambda cluster: requests.operate(cluster, "adopt", request, False))
            world.later(FAILURE_TIMEOUT * 2, partial(self.adopt, tries - 1))
        else:
            server.read_only, self.by_hand = True, None

    def mend(self):
        """Only what tillerman leaves to a person by design."""
        world, stored, primary = self.world, self.world.stored, self.world.primary
        has_lost_power_relaxed = any("syncing relaxed" in why for why in stored.history.strangers.values())
        if not (self.by_people or has_lost_power_relaxed):
            return
        for server in world.servers.values():
            is_known = server.name in stored.history.strangers or (stored.history.broken and server is primary)
            if server.running and server.binlog_closed and is_known:
                server.crash()
                server.start()
        self.visits = self.visits + 1 if primary.name in stored.history.strangers else 0
        is_barred = stored.history.broken and (stored.history.broken.cause, stored.history.broken.writes) == (
            "lost",
            "barred",
        )
        if (self.visits > 40 or is_barred) and primary.running and primary.read_only and not stored.operation:
            world.tell("go on with the primary's data")
            primary.read_only, primary.tampered_with = False, True
        unfit = [*stored.history.strangers, *stored.rebuilds.half_done]
        to_mend = [("rebuild", name) for name in unfit if name != primary.name]
        for name, note in stored.errant.notes.items():
            if name not in stored.errant.quarantined and note.finding:
                to_mend.append(("errant_repair" if note.finding.effect == "no_data" else "rebuild", name))
            elif note.finding and (note.finding.incomplete or self._stays_quarantined(name)):
                # What cannot be saved, or may be known to a client, is not erased unasked.
                to_mend.append(("rebuild", name))
        for kind, name in [(kind, name) for kind, name in to_mend if name not in stored.rebuilds.running][:1]:
            request = Request(by="dba", to=name, accept_data_loss=True)
            self.request(partial(requests.operate, kind=kind, request=request, dry_run=False))

    def _stays_quarantined(self, name):
        situation = self.world.cluster and self.world.cluster.situation()
        is_rewinding = situation and situation.settings.rejoin == "rewind" and situation.status(name)
        return is_rewinding and rewinds.why_not_unasked(situation, name) is not None

    def kill_controller(self):
        if self.world.deposing:
            # It freezes a moment later, and so in the middle of whatever the step does.
            self.world.later(self.dice.random() * 0.03, self.depose)
            return
        self.world.kill_controller()
        self.for_a_while(self.world.start_controller)

    def depose(self):
        world = self.world
        frozen = world.freeze_controller()
        world.later(FAILURE_TIMEOUT / 2, world.start_controller)
        world.later(FAILURE_TIMEOUT / 2, partial(self.for_a_while, frozen.thawed.set))

    def request(self, call):
        async def quietly(cluster):
            with contextlib.suppress(Refused, Deposed):
                await call(cluster)

        if cluster := self.world.cluster:
            task = self.world.spawn(quietly(cluster))
            self.world.controller.add_done_callback(lambda _: task.cancel())

    def ask(self, kind, to, gtids=None):
        self.request(
            lambda cluster: requests.operate(cluster, kind, Request(by="dba", to=to, accept_errant=gtids), False)
        )

    def control(self, change):
        self.request(lambda cluster: requests.control(cluster, change))

    def maintain(self, name):
        self.control(lambda s: members.begin_maintenance(s, Request(by="dba", to=name), "patch", 3 * FAILURE_TIMEOUT))

    def cancel(self):
        if operation := self.world.stored.operation:
            self.request(lambda cluster: requests.cancel(cluster, operation.id, "dba"))
