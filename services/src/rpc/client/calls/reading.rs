//! What a client does with its server's messages.

use weftlink_engine::Endpoint;

use super::{Calls, Moving};
use crate::rpc::line::Message;
use crate::rpc::wire::{self, Header};
use crate::rpc::{Error, ErrorKind, Result};

impl Calls {
    pub(super) fn read(&mut self, endpoint: &mut Endpoint) {
        if let Err(error) = self.read_all(endpoint) {
            self.lose(endpoint, &error);
        }
    }

    /// An error ends the connection.
    #[inline(always)]
    fn read_all(&mut self, endpoint: &mut Endpoint) -> Result<()> {
        while let Some(line) = &mut self.line {
            let mut message = line.finish(endpoint);
            if message.is_none() {
                let longest = (self.terms.max_message as usize).max(wire::LONGEST_CAUSE);
                match line.peek(endpoint) {
                    None => break,
                    Some((Some(Header::Push { id, offset }), found)) => {
                        self.on_push(endpoint, (id, offset), found)?;
                    }
                    Some((Some(header), found)) if found.len <= longest => {
                        let received = line.receive(endpoint, (header, found.len), &mut self.spare);
                        message = received.map_err(lost)?;
                    }
                    Some(_) => return Err(malformed()),
                }
            }
            if let Some(message) = message {
                self.on_message(endpoint, message)?;
            }
        }
        Ok(())
    }

    #[inline(always)]
    pub(super) fn on_message(
        &mut self,
        endpoint: &mut Endpoint,
        (header, bytes): Message,
    ) -> Result<()> {
        match header {
            Header::Reply { id, failure } => {
                if self.window.get(wire::slot_of(id)).is_some_and(|slot| slot.0 == id)
                    && let (_, Some(key)) = self.window.remove(wire::slot_of(id))
                {
                    // The handler wants no more of the input.
                    let tickets = self.entries[key].tickets.iter();
                    tickets
                        .filter(|it| it.1 == Moving::Input)
                        .for_each(|it| endpoint.withdraw(it.0));
                    let result = match failure {
                        None => Ok(bytes),
                        Some((kind, ran)) => {
                            Err(Error::new(kind, ran, String::from_utf8_lossy(&bytes)))
                        }
                    };
                    self.settle(key, result);
                }
                Ok(())
            }
            Header::Pull { id, transfer } => self.on_pull(endpoint, (id, transfer), bytes),
            Header::Drained => {
                let may_have_run = self.line.as_ref().is_none_or(|line| line.has_gap);
                Err(Error::new(ErrorKind::ShuttingDown, may_have_run, "the server has shut down"))
            }
            _ => Err(malformed()),
        }
    }

    /// Ends the connection, and fails the calls that were sent on it. The others wait for the next.
    #[cold]
    pub(super) fn lose(&mut self, endpoint: &mut Endpoint, error: &Error) {
        let Some(line) = self.line.take() else { return };
        line.hang_up(endpoint);
        for (_, (_, key)) in std::mem::take(&mut self.window) {
            key.into_iter().for_each(|key| self.settle(key, Err(error.clone())));
        }
        endpoint.stir();
    }
}

#[cold]
pub(super) fn lost(cause: weftlink_engine::Error) -> Error {
    Error::after_running(ErrorKind::ConnectionLost, format_args!("the connection ended: {cause}"))
}

#[cold]
pub(super) fn malformed() -> Error {
    Error::after_running(ErrorKind::ConnectionLost, "the server sent a malformed message")
}
