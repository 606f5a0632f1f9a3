//! Start-up on every rank but the root: it calls the root, moves to the parent that it is given,
//! and takes children of its own until all have come.

use std::net::{IpAddr, SocketAddr, TcpListener};
use std::time::Duration;

use crate::call::{Callee, call};
use crate::deadline::Deadline;
use crate::handshake::PARENT_TAG;
use crate::lobby::{Arrival, Lobby};
use crate::network::Route;
use crate::tree::{FAN_OUT, Neighbour, Tree};
use crate::wire::Frame;
use crate::{Error, Job};

/// How long a parent may take to answer, before its child stays with the root instead.
const PARENT_PATIENCE: Duration = Duration::from_secs(3);

/// Returns once every rank has joined. Gives the root's addresses that other hosts called.
pub(crate) fn join(
    job: &Job,
    root: &Callee<'_>,
    deadline: Deadline,
) -> Result<(Tree, Vec<IpAddr>, Route), Error> {
    let (mut root, route, listener, answer) = loop {
        let (connection, called) = call(job, root, deadline)?;
        let route = Route {
            from: connection.local_ip(),
            to: SocketAddr::new(called.ip().to_canonical(), called.port()),
        };
        let listener = listen(job, route.from);
        let port = listener.iter().flat_map(TcpListener::local_addr).next().map(|it| it.port());
        let mut root = Neighbour { rank: 0, connection };
        let address = SocketAddr::new(route.from, port.unwrap_or(0));
        // With no answer, the root has dropped us to make room.
        if let Some(answer) = ask(&mut root, &Frame::Join(address), deadline)? {
            break (root, route, listener, answer);
        }
    };
    let (parent, answer) = match answer {
        Frame::Redirect(rank, address) => match move_to(job, rank, address, deadline) {
            Some(moved) => {
                root.connection.send(Frame::Moved(true).encode());
                moved
            }
            None => {
                let answer = ask(&mut root, &Frame::Moved(false), deadline)?;
                (root, answer.ok_or(Error::RankLeft { rank: 0 })?)
            }
        },
        answer => (root, answer),
    };
    // The depth says how long this rank may outstay its timeout.
    let depth = match answer {
        Frame::Adopted { depth } if (1..job.size).contains(&(depth as usize)) => depth,
        _ => return Err(Error::Protocol { rank: parent.rank }),
    };
    let mut tree = Tree::new(job.rank, job.size, deadline);
    (tree.parent, tree.depth) = (Some(parent), depth);
    let lobby = Lobby::new(Vec::from_iter(listener), &job.secret, PARENT_TAG);
    let networks = await_welcome(&mut tree, lobby).inspect_err(|error| tree.report(error))?;
    tree.send_down(Frame::Welcome(networks.clone()).encode());
    tree.finish_sending()?;
    Ok((tree, networks, route))
}

/// A rank that cannot listen is given no children. In a small job none is.
fn listen(job: &Job, ip: IpAddr) -> Option<TcpListener> {
    (job.size > 1 + FAN_OUT).then(|| job.ports.listen(ip).ok()).flatten()
}

/// Gives the answer to `question`, or `None` if the connection ends first.
fn ask(whom: &mut Neighbour, question: &Frame, deadline: Deadline) -> Result<Option<Frame>, Error> {
    whom.connection.send(question.encode());
    loop {
        match whom.connection.take_frame(whom.rank) {
            Ok(Some(Frame::Failure(error))) => return Err(error),
            Ok(None) if deadline.has_passed() => {
                return Err(Error::timeout(deadline.timeout(), [whom.rank].into_iter(), false));
            }
            Ok(None) => drop(deadline.wait([whom.connection.readable()])?),
            Err(Error::RankLeft { .. }) => return Ok(None),
            answer => return answer,
        }
    }
}

/// Gives the parent and its answer, unless it cannot be reached.
fn move_to(
    job: &Job,
    rank: usize,
    address: SocketAddr,
    deadline: Deadline,
) -> Option<(Neighbour, Frame)> {
    let (connection, _) =
        call(job, &Callee::Parent(address), deadline.at_most(PARENT_PATIENCE)).ok()?;
    let join = Frame::Join(SocketAddr::new(connection.local_ip(), 0));
    let mut parent = Neighbour { rank, connection };
    // From here on it may count us as its child, and would take our leaving for a failure.
    let answer = ask(&mut parent, &join, deadline).ok()??;
    Some((parent, answer))
}

fn await_welcome(tree: &mut Tree, mut lobby: Lobby) -> Result<Vec<IpAddr>, Error> {
    loop {
        if let Some(parent) = &mut tree.parent {
            match parent.hear()? {
                Some(Frame::Welcome(networks)) => return Ok(networks),
                Some(_) => return Err(Error::Protocol { rank: parent.rank }),
                None => {}
            }
        }
        tree.watch_children()?;
        tree.check_time()?;
        let ready = tree.wait(lobby.sockets(), lobby.longest_wait())?;
        for Arrival { connection, rank, size, address, .. } in lobby.serve(&ready)? {
            // The root has checked those that it sends here.
            if address.is_some() && size == tree.size {
                tree.adopt(Neighbour { rank, connection });
            }
        }
    }
}
