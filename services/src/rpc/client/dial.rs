//! Making a client's connection.

use std::net::SocketAddr;
use std::time::Duration;

use weftlink_engine::{Connector, Error, Result};

use super::core::Core;
use crate::rpc::clock;
use crate::rpc::line::Line;
use crate::rpc::wire::{Header, Terms};

const POLL_EVERY: Duration = Duration::from_micros(200);

impl Core {
    /// Tries each of the server's addresses once. Gives `None` as soon as it `is_unwanted`.
    pub(super) fn dial(&self, is_unwanted: &dyn Fn() -> bool) -> Result<Option<(Line, Terms)>> {
        let mut failure = None;
        for socket in crate::resolve(&self.server)? {
            match self.dial_at(socket, is_unwanted) {
                Err(error) => _ = failure.get_or_insert(error),
                made => return made,
            }
        }
        failure.map_or(Ok(None), Err)
    }

    fn dial_at(
        &self,
        mut socket: SocketAddr,
        is_unwanted: &dyn Fn() -> bool,
    ) -> Result<Option<(Line, Terms)>> {
        for is_redirected in [false, true] {
            let (endpoint, timeout) = (&self.hub.endpoint, self.timeout);
            let mut connector = Connector::to_service(endpoint, self.service, socket, timeout)?;
            let Some((connection, _)) = poll(is_unwanted, || connector.poll())? else {
                return Ok(None);
            };
            let (mut line, deadline) = (Line::new(connection), clock::after(timeout));
            let greeting = poll(is_unwanted, || match self.hear(&mut line)? {
                None if clock::now() > deadline => {
                    Err(Error::timeout(timeout, format!("the server at {socket} to greet"), &[]))
                }
                heard => Ok(heard),
            });
            if let Ok(Some(Header::Welcome(terms))) = greeting {
                return Ok(Some((line, terms)));
            }
            // Its links go too, or the thread that only passed us on would poll them for ever.
            let _ = self.with(|endpoint, _| {
                line.hang_up(endpoint);
                endpoint.remove_peer(connection.peer());
            });
            match greeting? {
                None => return Ok(None),
                Some(Header::Redirect { port }) if !is_redirected => socket.set_port(port),
                Some(_) => break,
            }
        }
        Err(Error::Malformed(format!("the server at {socket} sent a malformed greeting")))
    }

    fn hear(&self, line: &mut Line) -> Result<Option<Header>> {
        let heard = self.with(|endpoint, _| {
            endpoint.catch_up();
            let Some((header, found)) = line.peek(endpoint) else {
                return line.check(endpoint).map(|()| None);
            };
            endpoint.discard_waiting(line.connection, found.tag);
            Ok(header.or(Some(Header::Drained)))
        });
        heard.map_err(|_| Error::Forked)?
    }
}

fn poll<T>(
    is_unwanted: &dyn Fn() -> bool,
    mut step: impl FnMut() -> Result<Option<T>>,
) -> Result<Option<T>> {
    loop {
        match step()? {
            None if !is_unwanted() => std::thread::sleep(POLL_EVERY),
            value => return Ok(value),
        }
    }
}
