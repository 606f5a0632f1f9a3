//! Running one collective to its end.

use std::ptr::slice_from_raw_parts_mut;

use smallvec::SmallVec;
use weftlink_engine::{Endpoint, Envelope, Error, Result, SharedEndpoint};

use super::Communicator;
use crate::executor::Execution;
use crate::plan::{Buffer, Shape};
use crate::{Call, Collective, reduce};

/// What a communicator keeps from one collective to the next.
#[derive(Default)]
pub(super) struct BetweenCalls {
    calls_made: u64,
    last_stamp: u64,
    /// As large as any call has needed, so that a warm one allocates nothing.
    scratch: Vec<u8>,
}

/// Cancels what is still in flight on any exit, before the buffers go back to their owners.
struct Running<'a> {
    execution: Execution<'a>,
    endpoint: &'a SharedEndpoint,
    scratch: Vec<u8>,
}

impl Drop for Running<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if !self.execution.unfinished.is_empty() {
            self.cancel();
        }
    }
}

impl Running<'_> {
    #[cold]
    fn cancel(&mut self) {
        let tickets: Vec<_> = self.execution.unfinished.drain(..).map(|step| step.ticket).collect();
        self.endpoint.cancel(&tickets);
    }

    /// Tells the other ranks, which may be waiting for this one.
    #[cold]
    fn fail(&mut self, error: Option<Error>) -> Error {
        let execution = &self.execution;
        let abort = |endpoint: &mut Endpoint| {
            let error =
                error.unwrap_or_else(|| self.endpoint.timed_out(execution.describe_wait(endpoint)));
            endpoint.abort_context(
                execution.envelope.context,
                execution.envelope.tag,
                error.clone(),
            );
            error
        };
        // SAFETY: the endpoint stays in its place.
        let error = unsafe { self.endpoint.with_endpoint(abort) };
        self.cancel();
        error
    }
}

impl Communicator {
    /// Runs a collective on raw memory. It is in place if the shorter of the input and the output
    /// is this rank's block of the longer. A barrier has neither, and a broadcast only an output.
    ///
    /// # Errors
    /// As for the calls on slices, or [`Error::Length`] if the two overlap in any other way.
    ///
    /// # Safety
    /// For the lengths that [`Call::bytes`] gives, `input` is readable and `output` writable, and
    /// nothing else uses them during the call. Neither is null.
    #[doc(hidden)]
    pub unsafe fn run(&self, call: Call, input: *const u8, output: *mut u8) -> Result<()> {
        let (input_len, output_len) = call.bytes(self.size())?;
        let (element, len) = (call.element(), call.count * call.element());
        let root = match call.collective {
            Collective::Broadcast { root } => self.channel.peer(root).map(|_| root)?,
            _ => 0,
        };
        let kernel = match call.reduction() {
            Some((data_type, op)) => Some(reduce::kernel(data_type, op).ok_or_else(|| {
                Error::UnsupportedOp(format!(
                    "{op} is not defined for {data_type}; use an integer type"
                ))
            })?),
            None => None,
        };
        let (from, to) = (input.addr(), output.addr());
        let in_place = from.max(to) < (from + input_len).min(to + output_len);
        let own_block = |shorter: bool| if shorter { self.rank * len } else { 0 };
        if in_place
            && from + own_block(output_len < input_len) != to + own_block(input_len < output_len)
        {
            return Err(Error::Length(format!(
                "the input and the output of {call} overlap, but not as in place"
            )));
        }

        let segment = self.chooser.segment;
        let shape =
            Shape { rank: self.rank, ranks: self.size(), root, len, element, segment, in_place };
        let choice = self.chooser.choose(call.collective, len);
        let execution = Execution {
            call,
            choice,
            shape,
            peers: self.channel.peers(),
            envelope: Envelope {
                context: self.collective_context,
                tag: 0,
                stamp: call.fingerprint(),
            },
            buffers: [(input.cast_mut(), input_len), (output, output_len), (output, 0)]
                .map(|(start, len)| slice_from_raw_parts_mut(start, len)),
            previous_stamp: 0,
            noticed_in: None,
            kernel,
            rounds: 0..choice.rounds(&shape),
            unfinished: SmallVec::new(),
        };
        let endpoint = self.channel.endpoint();
        let mut running = Running { execution, endpoint, scratch: Vec::new() };
        let (scratch_len, mut started) = (choice.scratch_bytes(&shape), false);

        let step = |endpoint: &mut Endpoint, stalled: bool| {
            let Running { execution, scratch, .. } = &mut running;
            // SAFETY: the step runs under the endpoint's lock.
            let between_calls = unsafe { &mut *self.between_calls.get() };
            if !std::mem::replace(&mut started, true) {
                execution.envelope.tag = between_calls.calls_made;
                between_calls.calls_made += 1;
                execution.previous_stamp =
                    std::mem::replace(&mut between_calls.last_stamp, execution.envelope.stamp);
                if scratch_len > 0 {
                    *scratch = std::mem::take(&mut between_calls.scratch);
                    scratch.resize(scratch.len().max(scratch_len), 0);
                    execution.buffers[Buffer::Scratch as usize] = &raw mut scratch[..];
                }
            }
            // SAFETY: the caller vouches for its buffers, and `running` cancels before it frees.
            match unsafe { execution.advance(endpoint) } {
                Ok(false) if stalled => {
                    execution.send_notices(endpoint);
                    execution.find_mismatch(endpoint).map(|error| Some(Box::new(error)))
                }
                Ok(false) => None,
                Ok(true) => {
                    if scratch_len > 0 {
                        between_calls.scratch = std::mem::take(scratch);
                    }
                    Some(None)
                }
                Err(error) => Some(Some(Box::new(error))),
            }
        };
        // SAFETY: the endpoint stays in its place.
        match unsafe { endpoint.wait_with_endpoint(step) } {
            Some(None) => Ok(()),
            failure => Err(running.fail(failure.flatten().map(|error| *error))),
        }
    }
}
