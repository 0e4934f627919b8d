"""The handlers of protos/moose_runtime/protos/worker.proto."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import suppress

import grpc
from google.protobuf.message import DecodeError

from moose_runtime import __version__
from moose_runtime.errors import BusyError, CancelledError, MooseError, ProgramError, UnreachableError
from moose_runtime.executor import Executor
from moose_runtime.protos import worker_pb2 as pb
from moose_runtime.storage import describe
from moose_runtime.transport.channel import Channel
from moose_runtime.transport.grpc import rpc
from moose_runtime.transport.grpc.calls import AnsweredCall, certificate_of
from moose_runtime.values import Layout
from moose_runtime.worker import dry_runs, inventory, models
from moose_runtime.worker.kept_calls import IdleCalls, Pulls
from moose_runtime.worker.listener import LinkListener
from moose_runtime.worker.party import Party
from moose_runtime.worker.permit import Permit
from moose_runtime.worker.programs import ProgramCache
from moose_runtime.worker.run import Run, failure_message, peer_addresses


class _CallerLeft(Exception):
    """Before the run started, as it does when another worker refuses."""


def _expect(caller: Channel, *kinds: str) -> pb.CallerMessage:
    try:
        message = pb.CallerMessage.FromString(caller.inbox.hear())
    except (UnreachableError, CancelledError):
        raise _CallerLeft from None
    except DecodeError:
        message = pb.CallerMessage()
    if message.WhichOneof("kind") not in kinds:
        raise ProgramError(f"The caller did not send `{kinds[0]}`.")
    return message


class Service:
    def __init__(self, party: Party) -> None:
        self._party = party
        self._programs = ProgramCache()
        self._runs: dict[bytes, Run] = {}
        self._idle_callers, self._pulls = IdleCalls(), Pulls(party)
        self.listener = LinkListener(party, self._converse)

    def identify(self, request: pb.IdentifyRequest, call: grpc.ServicerContext) -> pb.IdentifyReply:
        party = self._party
        reply = pb.IdentifyReply(host=party.name, protocol_version=rpc.PROTOCOL_VERSION, release=__version__)
        try:
            party.check_release(request.release)
            party.rights(party.identity(call))
            party.admission.check_open()
            party.check_storage()
        except MooseError as error:
            reply.failure.CopyFrom(rpc.to_failure(error))
        return reply

    def describe(self, request: pb.DescribeRequest, call: grpc.ServicerContext) -> pb.DescribeReply:
        party, identity = self._party, None
        try:
            party.check_name(request.host)
            rights = party.rights(identity := party.identity(call))
            rights.check_acting(f"learn the shape of {request.key!r:.200}; give `load` a dtype and shape=")
            rights.check_key("load", request.key, party.folder)
            party.audit.record("shape given", vital=True, identity=identity, key=request.key[:200])
            value = party.storage.load(request.key, request.query)
            return pb.DescribeReply(layout=describe(value, f"Stored value {request.key!r}").to_proto())
        except MooseError as error:
            party.audit.record("shape refused", identity=identity, error=type(error).__name__, reason=error.message)
            return pb.DescribeReply(failure=rpc.to_failure(error))

    def models(self, request: pb.ModelRequest, call: grpc.ServicerContext) -> pb.ModelReply:
        party, identity = self._party, None
        try:
            party.check_release(request.release)
            party.check_name(request.host)
            return models.answer(party, party.rights(identity := party.identity(call)), request)
        except MooseError as error:
            about = {"identity": identity, "request": request.WhichOneof("kind"), "model": request.model.name[:64]}
            party.audit.record("model request refused", **about, error=type(error).__name__, reason=error.message)
            return pb.ModelReply(failure=rpc.to_failure(error))

    def inventory(self, request: pb.InventoryRequest, call: grpc.ServicerContext) -> pb.InventoryReply:
        party, identity = self._party, None
        try:
            party.check_name(request.host)
            rights = party.rights(identity := party.identity(call))
            party.check_storage()
            return inventory.answer(party, rights, request)
        except MooseError as error:
            party.audit.record("inventory refused", identity=identity, error=type(error).__name__, reason=error.message)
            return pb.InventoryReply(failure=rpc.to_failure(error))

    def dry_run(self, requests: Iterator[pb.DryRunRequest], call: grpc.ServicerContext) -> pb.DryRunReply:
        return dry_runs.answer(self._party, self._programs, requests, call)

    def lifeline(self, request: pb.LifelineRequest, call: grpc.ServicerContext) -> Iterator[bytes]:
        """Whoever is refused goes on over gRPC, and hears the reason there."""
        party = self._party
        try:
            party.check_name(request.host)
            Permit(party).check_caller(identity := party.identity(call))
            if request.receiver:
                party.check_receiver(certificate_of(call), request.receiver)
        except MooseError:
            return iter(())
        return self.listener.hold(identity, request.receiver, call)

    def pull(self, request: pb.PullRequest, call: grpc.ServicerContext) -> Iterator[bytes]:
        try:
            self._party.check_receiver(certificate_of(call), request.receiver)
        except MooseError as error:
            self._party.audit.record("peer refused", error=type(error).__name__, reason=error.message)
            call.abort(grpc.StatusCode.PERMISSION_DENIED, error.message)
        run = self._runs.get(request.run_id)
        delivery = run.claim(request.receiver) if run and run.launch.digest == request.digest else None
        if delivery is None:
            call.abort(grpc.StatusCode.NOT_FOUND, "it has no such run of this program")
        return self._pulls.serve(delivery, call)

    def run(self, requests: Iterator[bytes], call: grpc.ServicerContext) -> Iterator[bytes]:
        caller = AnsweredCall(requests, call)
        threading.Thread(target=self._serve_call, args=[caller], name="moose-run", daemon=True).start()
        return caller.outbox.messages()

    def _serve_call(self, caller: AnsweredCall) -> None:
        """Serve one run after another, until one fails or either end gives up the call."""
        try:
            while self._converse(caller):
                self._idle_callers.add(caller, caller.outbox.close)
                has_spoken = caller.wait()
                if not (self._idle_callers.remove(caller) and has_spoken):
                    break
        finally:
            caller.outbox.close()

    def stop(self) -> None:
        """End the links and calls that wait for another run."""
        self.listener.stop()
        self._idle_callers.close()
        self._pulls.stop()

    @property
    def is_idle(self) -> bool:
        """Whether every run has had its last word."""
        return not self._runs

    def _converse(self, caller: Channel) -> bool:
        """Serve one run, over gRPC or a direct link. Returns whether that could serve another."""
        party, permit, run, is_clean = self._party, Permit(self._party), None, False
        try:
            permit.check_caller(party.identify(caller.certificate))
            permit.check_launch(launch := _expect(caller, "launch").launch)
            caller.inbox.sender = launch.caller_host or "the caller"
            executor = permit.repair or self._programs.get(launch.digest) or self._fetch(launch, caller)
            permit.check_graph(executor)
            run = self._runs[launch.run_id] = Run(party, self.listener, self._pulls, caller, launch, executor, permit)
            party.watch.add(run.check)
            caller.outbox.say(run.admit())
            if (message := _expect(caller, "start", "withdraw")).HasField("start"):
                permit.start(executor)
                is_clean = run.execute(message.start)
            else:
                run.end()
                is_clean = True
        except _CallerLeft:
            pass
        except Exception as cause:
            error = cause if isinstance(cause, MooseError) else MooseError(f"{type(cause).__name__} in the worker.")
            is_clean = isinstance(error, BusyError)
            if not is_clean or launch.waits:  # or the caller will ask again, to wait
                permit.end(error)
            caller.outbox.say(failure_message(error))
        finally:
            if run:
                party.watch.remove(run.check)
                del self._runs[launch.run_id]
                if not is_clean:
                    run.close()
                    run.end()
        return is_clean

    def _dial_ahead(self, launch: pb.Launch) -> None:
        """Dial the peers while the program loads, so that even a first run may have direct links to them."""
        peers = {peer.host for peer in launch.peers} - {launch.host, launch.caller_host}
        with suppress(MooseError):  # the run is refused later, if it needs a peer that has no address
            addresses = peer_addresses(self._party, launch, peers)
            self._party.dialer.dial_ahead({peer: addresses[peer] for peer in peers}, launch.host)

    def _fetch(self, launch: pb.Launch, caller: Channel) -> Executor:
        caller.outbox.say(pb.WorkerMessage(need_program=pb.Signal()).SerializeToString())
        self._dial_ahead(launch)

        def read(size: int) -> bytes:
            return caller.inbox.receive(Layout("uint8", (size,))).tobytes()

        return self._programs.open(launch.digest, _expect(caller, "upload").upload, self._party.settings, read)
