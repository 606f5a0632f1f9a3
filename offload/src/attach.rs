//! The client's side of the set-up.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use weftlink_collectives::{Blocks, Collective, Communicator};
use weftlink_engine::{Address, Connector, Endpoint, Error, PeerName, Result, SharedEndpoint};

use crate::errand::Attachment;
use crate::line::Line;
use crate::wire::{self, MAX_ANSWER_BYTES, Member, Roster};
use crate::{PATIENCE, SERVICE, socket};

/// Makes a duplicate of a communicator whose collectives each rank's `server` runs. It is a
/// collective, and fails on every rank if it does on any.
///
/// The server has to take at least `depth` collectives at once. `open` makes an endpoint that has
/// the server's secret, at one of this host's addresses.
///
/// # Errors
/// This rank's own, or [`Error::Abandoned`] with another's.
pub fn attach(
    communicator: &Communicator,
    server: Result<&str>,
    depth: usize,
    open: impl FnOnce(IpAddr) -> Result<Endpoint>,
) -> Result<Communicator> {
    let made = communicator.duplicate()?;
    let own = server.and_then(|server| get_proxy(&made, server, depth, open));
    let proxies = share(&made, own.as_ref().map(|(_, address)| &address[..]))?;
    let (attachment, _) = own?;

    let introduce = || {
        let member = |(rank, address): (usize, &Vec<u8>)| {
            let (job_rank, host) = (made.job_rank(rank)?, made.host_of(rank));
            Ok(Member { job_rank, host, proxy: Address::from_bytes(address)? })
        };
        let members = proxies.iter().enumerate().map(member).collect::<Result<_>>()?;
        attachment.line.send(&Roster { rank: made.rank(), members }.to_bytes())?;
        hear(&attachment.line)
    };
    share(&made, introduce().as_deref())?;
    Ok(made.delegating_to(Arc::new(attachment)))
}

/// Gives every rank's bytes, or else this rank's error or the first of another.
fn share(communicator: &Communicator, own: Result<&[u8], &Error>) -> Result<Vec<Vec<u8>>> {
    let answer = wire::write_answer(own);
    let mut lens = vec![0; communicator.size()];
    communicator.allgather(&[answer.len()], &mut lens)?;
    let blocks = Blocks::packed(&Vec::from_iter(lens.iter().map(|&it| it.min(MAX_ANSWER_BYTES))))?;
    let mut all = vec![0u8; blocks.extent()];
    communicator.run(&Collective::allgather_varying(&blocks), (&answer[..], &mut all[..]))?;
    own.map_err(Error::clone)?;
    let read = |(rank, block): (usize, &std::ops::Range<usize>)| {
        let sender = PeerName::Rank(communicator.job_rank(rank)?);
        wire::read_answer(sender, &all[block.clone()]).map(<[u8]>::to_vec)
    };
    blocks.ranges().iter().enumerate().map(read).collect()
}

fn hear(line: &Line) -> Result<Vec<u8>> {
    let answer = line.receive(MAX_ANSWER_BYTES, || false)?;
    wire::read_answer(PeerName::OffloadServer, &answer).map(<[u8]>::to_vec)
}

/// Gives the link to a new proxy, and that one's address.
fn get_proxy(
    made: &Communicator,
    server: &str,
    depth: usize,
    open: impl FnOnce(IpAddr) -> Result<Endpoint>,
) -> Result<(Attachment, Vec<u8>)> {
    let (socket, own_ip) = socket::reach(server)?;
    let at_server = |error| match error {
        Error::NoConnection { .. } => error,
        error => Error::no_connection(socket, error),
    };
    let endpoint = made.channel().endpoint();
    let endpoint = endpoint.with_timeout(endpoint.timeout().min(PATIENCE));
    // The job's own endpoint has another secret.
    let visitor = open(own_ip)?;
    let secret = visitor.shared_secret().expect("it has the server's secret");
    let visitor = SharedEndpoint::new(visitor, endpoint.timeout());
    let address = call_at_door(&visitor, socket, made.id()).map_err(at_server)?;
    drop(visitor);

    let proxy = Address::from_bytes(&address)?;
    // SAFETY: the endpoint stays in its place.
    let peer = unsafe {
        endpoint.with_endpoint(|it| it.add_foreign_peer(proxy, PeerName::OffloadServer, secret))
    };
    let [_, context] = Communicator::contexts(made.id()).expect("it is a communicator's id");
    let mut attachment = Attachment::new(Line { endpoint, peer, contexts: [context; 2] });
    let max_queue =
        hear(&attachment.line).and_then(|it| wire::read_word(&it)).map_err(at_server)?;
    if depth.max(1) > max_queue {
        return Err(Error::Argument(format!(
            "a queue of {depth} is longer than the {max_queue} that the offload server at {socket} \
             takes; ask for fewer, or raise its --max-queue"
        )));
    }
    attachment.max_queue = max_queue;
    Ok((attachment, address))
}

fn call_at_door(visitor: &SharedEndpoint, socket: SocketAddr, id: u32) -> Result<Vec<u8>> {
    let mut connector = Connector::to_service(visitor, SERVICE, socket, visitor.timeout())?;
    let line = loop {
        match connector.poll()? {
            Some((connection, _)) => break Line::over(visitor, connection),
            None => std::thread::sleep(Duration::from_micros(100)),
        }
    };
    line.send(&wire::write_hello(id))?;
    hear(&line)
}
