"""The lossy network, which routes each request from its client to a service instance."""

from __future__ import annotations

from functools import partial
from math import ceil

from retrylab.core.clients.factory import Channel
from retrylab.core.execution.schedule import Schedule
from retrylab.core.faults.plan import REQUEST_FAULTS, filter_kinds
from retrylab.core.http.call import LATENCY, HttpCall, Request
from retrylab.core.processes.service import Service
from retrylab.core.processes.supervisor import ProcessInstance
from retrylab.core.trace import ArrivalEvent

# Shorter than any round trip, so that the two copies of a request overlap.
_DUPLICATE_LAG_SECONDS = 0.0005
_IN_TRANSIT_FAULTS = ("refuse", "drop-request", "error-before", "delay", "throttle", "outage")


class Network:
    """Routes requests to services, and applies the faults that affect a request in transit."""

    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule
        self.services: dict[str, Service] = {}
        self._outage_end_times: dict[str, float] = {}
        """The loop time at which the latest outage of each service ends."""

    def get_service(self, name: str) -> Service:
        """Return the service called `name`, or halt the run if there is none."""
        if name not in self.services:
            self.schedule.termination.halt_run(
                "unsupported",
                (
                    f"The world has no service named {name!r}, and a run has no real network. "
                    "Start the service with world.serve(...). "
                    f"Registered services: {', '.join(self.services) or 'none'}."
                ),
            )
        return self.services[name]

    async def open_call(
        self, caller: ProcessInstance | None, channel: Channel, request: Request
    ) -> HttpCall:
        """Take the steps that precede sending `request`, and return its `HttpCall` with any fault.

        `caller` is None if the scenario sends the request.
        """
        schedule, service = self.schedule, self.get_service(channel.service or request.host)
        lane = channel.lane or (caller.name if caller else "client")
        call = HttpCall(schedule, lane, service.name, request)
        if caller:
            await caller.reach_step(f"call {service.name} {call.action}", call.poll_key)
            caller.exit_callbacks.append(call.disconnect_client)
        await schedule.count_step()
        kinds = filter_kinds(filter_kinds(REQUEST_FAULTS, channel.kinds), service.faults)
        explicit = channel.kinds is not None or service.faults is not None
        call.is_exempt_from_outage = "outage" not in kinds
        injector = schedule.injector
        call.fault = injector.reach_step(service.name, call.action, kinds, call.poll_key, explicit)
        call.site = injector.sites[-1] if injector.active else None
        kind = call.fault.kind if call.fault else None
        call.connection_refused = kind == "refuse" or (
            kind not in _IN_TRANSIT_FAULTS and service.is_down
        )
        return call

    def send_request(self, call: HttpCall) -> None:
        """Record the request of `call`, and schedule its delivery according to its fault."""
        schedule, fault = self.schedule, call.fault
        kind = fault.kind if fault else None
        first_instance = next(iter(self.services[call.service].supervisors))
        call.record_request(first_instance, kind if kind in _IN_TRANSIT_FAULTS else None)
        if kind == "refuse":
            call.refuse_connection()
        elif call.connection_refused:
            call.request_event.fault = "refuse"
            schedule.call_later(LATENCY, call.refuse_connection)
        elif kind == "error-before":
            schedule.call_later(LATENCY, call.send_gateway_error)
        elif fault and kind == "throttle":
            schedule.call_later(LATENCY, call.send_gateway_error, 429, ceil(fault.seconds))
        elif fault and kind == "outage":
            end_time = schedule.call_later_before_settle(LATENCY + fault.seconds, lambda: None)
            schedule.call_later(LATENCY, self._begin_outage, call, end_time)
        elif fault and kind == "delay":
            schedule.call_later_before_settle(
                LATENCY + fault.seconds, self._deliver_request, call, kind
            )
        elif kind != "drop-request":
            schedule.call_later_before_settle(LATENCY, self._deliver_request, call, None)
            if kind == "duplicate":
                schedule.call_later(
                    LATENCY + _DUPLICATE_LAG_SECONDS, self._deliver_request, call, kind
                )

    def _begin_outage(self, call: HttpCall, end_time: float) -> None:
        """Reject `call`, and all requests to its service until the loop time `end_time`."""
        previous_end_time = self._outage_end_times.get(call.service, end_time)
        self._outage_end_times[call.service] = max(previous_end_time, end_time)
        call.send_gateway_error()

    def _is_in_outage(self, call: HttpCall) -> bool:
        end_time = self._outage_end_times.get(call.service)
        if end_time is None or call.is_exempt_from_outage:
            return False
        return self.schedule.loop.time() < end_time

    def _deliver_request(self, call: HttpCall, fault: str | None) -> None:
        """Pass `call` to an available instance. If there is none, queue the call or refuse it."""
        service, event = self.services[call.service], call.request_event
        if self._is_in_outage(call):
            if fault != "duplicate":
                event.fault = event.fault or "outage"
                call.send_gateway_error()
            return
        instance = service.choose_instance(call.request)
        if instance is None:
            # The load balancer queues the request while an instance is about to restart.
            supervisors = service.supervisors.values()
            restart_times = [
                supervisor.restart_at for supervisor in supervisors if supervisor.restart_at
            ]
            stopping = [
                supervisor.current for supervisor in supervisors if not supervisor.current.dead
            ]
            if restart_times:
                restart_at = min(restart_times)
                self.schedule.loop.schedule_at(restart_at, self._deliver_request, call, fault)
            elif stopping:
                redeliver = partial(self.schedule.call_later, 0, self._deliver_request, call, fault)
                stopping[0].exit_callbacks.append(redeliver)
            else:
                event.fault = event.fault or "refuse"
                call.refuse_connection()
            return
        if fault != "duplicate":
            event.to = instance.name
        if fault:
            data = {"key": event.key, "sent": event.time}
            self.schedule.set_pending_steps(event.steps[-1:])
            self.schedule.record_event(
                ArrivalEvent, call.lane, event.text, instance.name, fault, data
            )
        instance.handle.accept_call(call)
