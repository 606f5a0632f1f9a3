//! The catalogue. The LTTng probes, the NVTX calls, the timeline and `docs/events.md` follow from it.
//!
//! An event is named for its subject and then what happened. What a caller asked for has a `begin`
//! and an `end`, and the steps within it `start` and `finish`.

use crate::schema::Shape::{Begins, Ends, Mark};
use crate::schema::{Range, catalogue};

/// A send, a receive or an access to a window.
pub static REQUEST: Range = Range { name: "request", key: &["request"] };

/// One rank's part in a collective.
pub static COLLECTIVE: Range = Range { name: "collective", key: &["comm", "number"] };

/// A half of a dispatch or combine, or a transfer of pages.
pub static TENSOR: Range = Range { name: "tensor", key: &["request"] };

/// A remote call, at its client.
pub static CALL: Range = Range { name: "call", key: &["request"] };

/// A remote call, at its server.
pub static HANDLING: Range = Range { name: "handling", key: &["peer", "request"] };

catalogue! {
    fields {
        /// The same random number on every rank of a job, or 0 outside a job.
        job: Id,
        /// The rank in the job. An endpoint that has none gets a random number below −1.
        rank: Rank,
        /// The other side's `rank`, or −1 for any or none.
        peer: Rank,
        /// The backend and its device, such as `tcp/eth0`. Empty until the peer is known and connected.
        device: Text,
        /// Which of the links to the peer, from 0.
        rail: Small,
        /// The communicator: three times its id for messages, and one more for its collectives.
        /// 0 where no request is concerned.
        comm: Small,
        /// The message's tag, or 2⁶⁴ − 1 for any. Within a collective, that collective's `number`.
        tag: Large,
        /// How many came before it: sends to this peer, or collectives on this communicator.
        number: Large,
        /// The packet's place among those from its sender to its receiver, the same on both sides.
        /// A read or a write is no packet, and has 0.
        sequence: Small,
        /// Names a request on this rank from its begin to its end, or is 0 for none.
        request: Id,
        /// The `request` on the other side, or 0 if it is not known.
        peer_request: Id,
        /// The caller's own request, as given to `set_trace_label`, or 0.
        caller: Id,
        /// Bytes. For a collective, those of the longer of its input and output.
        size: Large,
        /// Bytes from the start of a window's part.
        offset: Large,
        /// What a control message is, such as `offer`, `accept`, `done` or `credit`.
        kind: Text,
        /// How a segment moves: `message`, `write`, `read`, or `map` for a copy through a mapping.
        way: Text,
        /// The token that the transport gave back.
        context: Id,
        /// The name of a collective, of an atomic operation or of an operation on tensors.
        operation: Text,
        /// The algorithm that a collective uses.
        algorithm: Text,
        /// A round of the algorithm, from 0. A long collective runs it once for each slice.
        round: Large,
        /// How many ranks the communicator has.
        ranks: Small,
        /// The job's rank that is the communicator's first. With `comm`, it names the communicator.
        leader: Rank,
        /// The name of a remote method or of a lock.
        name: Text,
        /// A lock's fencing token.
        token: Large,
        /// Where memory starts.
        address: Id,
        /// How long it took, in nanoseconds.
        duration: Large,
        /// 1 if it failed or was cancelled, and otherwise 0.
        failed: Small,
        /// Why, in words.
        cause: Text,
    }

    events {
        /// A send is posted.
        SendBegin = send_begin(peer, device, comm, tag, number, size, request, caller):
            Begins(&REQUEST), payload size;
        /// The caller learns that a send is over.
        SendEnd = send_end(peer, device, comm, request, failed): Ends(&REQUEST);
        /// A receive is posted, with a buffer of this size.
        RecvBegin = recv_begin(peer, device, comm, tag, size, request, caller):
            Begins(&REQUEST), payload size;
        /// A receive takes the message whose first packet had this sequence number.
        RecvMatch = recv_match(peer, comm, tag, sequence, size, request, peer_request):
            Mark, payload size;
        /// The caller learns that a receive is over.
        RecvEnd = recv_end(peer, device, comm, size, request, failed): Ends(&REQUEST);

        /// A message that fits one packet goes to the transport.
        EagerSendStart = eager_send_start(peer, device, rail, comm, sequence, size, request):
            Mark, payload size;
        /// The transport has done with its buffer.
        EagerSendFinish = eager_send_finish(peer, device, rail, comm, sequence, size, request):
            Mark, payload size;
        /// Such a message arrives.
        EagerRecv = eager_recv(peer, device, rail, comm, sequence, size): Mark, payload size;

        /// A control message goes to the transport.
        ControlSendStart =
            control_send_start(peer, device, rail, comm, sequence, kind, request, peer_request):
            Mark, payload sequence;
        /// The transport has done with it.
        ControlSendFinish =
            control_send_finish(peer, device, rail, comm, sequence, kind, request, peer_request):
            Mark, payload sequence;
        /// A control message arrives.
        ControlRecv = control_recv(peer, device, rail, comm, sequence, kind, request, peer_request):
            Mark, payload sequence;

        /// A part of a longer message, or of an access to a window, goes to the transport.
        SegmentSendStart =
            segment_send_start(peer, device, rail, comm, sequence, way, size, request):
            Mark, payload size;
        /// The transport has done with its buffer.
        SegmentSendFinish =
            segment_send_finish(peer, device, rail, comm, sequence, way, size, request):
            Mark, payload size;
        /// Such a part has arrived, or has been read from the peer.
        SegmentRecv = segment_recv(peer, device, rail, comm, sequence, way, size, request):
            Mark, payload size;
        /// A transport reports the end of a post that it did not finish at once.
        Completion = completion(device, request, context, failed): Mark, payload request;

        /// A request has to wait for a connection, for credit, or for room in the transport.
        QueueInsert = queue_insert(peer, request): Mark, payload request;
        /// It waits no longer.
        QueueRemove = queue_remove(peer, request): Mark, payload request;

        /// A put to a window is posted. One through a mapping has the `request` 0.
        PutBegin = put_begin(peer, device, offset, size, request, caller):
            Begins(&REQUEST), payload size;
        /// A get from a window is posted.
        GetBegin = get_begin(peer, device, offset, size, request, caller):
            Begins(&REQUEST), payload size;
        /// An atomic operation on a window is posted.
        AtomicBegin = atomic_begin(peer, device, operation, offset, request, caller):
            Begins(&REQUEST), payload offset;
        /// A flush of the puts to a peer is posted.
        FlushBegin = flush_begin(peer, device, request, caller): Begins(&REQUEST), payload request;
        /// The caller learns that one of those four is over.
        AccessEnd = access_end(peer, device, request, failed): Ends(&REQUEST);

        /// A rank enters a collective.
        CollectiveBegin =
            collective_begin(comm, leader, ranks, number, operation, algorithm, size, caller):
            Begins(&COLLECTIVE), payload size;
        /// It posts the sends and receives of a round.
        CollectiveRound = collective_round(comm, number, round): Mark, payload round;
        /// It leaves the collective.
        CollectiveEnd = collective_end(comm, leader, number, operation, algorithm, failed):
            Ends(&COLLECTIVE);

        /// A half of a dispatch or combine, or a transfer of pages begins.
        TensorBegin = tensor_begin(peer, operation, size, request, caller):
            Begins(&TENSOR), payload size;
        /// The caller learns that it is over.
        TensorEnd = tensor_end(peer, operation, request, failed): Ends(&TENSOR);

        /// A client sends a remote call, with an argument of this size.
        CallBegin = call_begin(peer, name, size, request, caller): Begins(&CALL), payload size;
        /// It has the reply, or has given the call up.
        CallEnd = call_end(peer, request, failed): Ends(&CALL);
        /// A server takes up the call that its client knows as this `request`.
        HandlingBegin = handling_begin(peer, name, size, request): Begins(&HANDLING), payload size;
        /// It replies.
        HandlingEnd = handling_end(peer, size, request, failed): Ends(&HANDLING);
        /// A lock server grants a lock, with a lease of this duration.
        LockGrant = lock_grant(name, token, duration): Mark, payload token;
        /// It takes one back. That has `failed` if the lease had run out.
        LockRelease = lock_release(name, token, failed): Mark, payload token;

        /// A link to a peer is ready.
        Connect = connect(peer, device, rail): Mark, payload rail;
        /// A peer has finished, or is lost.
        Disconnect = disconnect(peer, failed, cause): Mark, payload failed;
        /// One of the links to a peer has failed or cannot be made, and the peer lives.
        RailFailure = rail_failure(peer, device, rail, cause): Mark, payload rail;
        /// Memory has been registered with a transport.
        MemoryRegister = memory_register(peer, device, rail, address, size, duration): Mark, payload size;
        /// A request or a collective ends with this error.
        Error = error(peer, comm, request, cause): Mark, payload request;
    }
}
