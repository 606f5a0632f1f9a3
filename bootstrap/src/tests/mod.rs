//! Whole start-ups over loopback, with a thread for each rank.

mod contacts;
mod embedding;
mod failures;
mod strangers;
mod success;
mod trees;

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use socket2::Socket;

use crate::deadline::Deadline;
use crate::handshake::{self, GREETING_BYTES, Greetings, NO_TAG, VERDICT_BYTES, VERSION};
use crate::wire::Frame;
use crate::{Error, Job, Rendezvous, Secret, socket};

/// A timeout that only a broken test reaches.
pub(crate) const PATIENCE: Duration = Duration::from_secs(30);

/// A timeout that a test means to reach, with time for those who do come to be admitted.
const BRIEF: Duration = Duration::from_secs(1);

/// Holds a free port without listening, as the launcher does.
pub(crate) fn reserve(address: &str) -> (Socket, SocketAddr) {
    let address: SocketAddr = address.parse().unwrap();
    let socket = socket::open(address).unwrap();
    socket.bind(&address.into()).unwrap();
    let bound = socket.local_addr().unwrap().as_socket().unwrap();
    (socket, bound)
}

/// One job's address, size and secret.
struct Venue {
    reservation: Socket,
    address: SocketAddr,
    size: usize,
    secret: Secret,
}

type Joining = JoinHandle<Result<Rendezvous, Error>>;

impl Venue {
    fn new(size: usize) -> Self {
        Self::at("127.0.0.1:0", size)
    }

    fn at(address: &str, size: usize) -> Self {
        // This one process has the connections of every rank.
        let limit = getrlimit(Resource::Nofile);
        setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }).unwrap();
        let (reservation, address) = reserve(address);
        Self { reservation, address, size, secret: Secret::random().unwrap() }
    }

    fn job(&self, rank: usize) -> Job {
        let root = Some(self.address.to_string());
        Job { rank, size: self.size, root, secret: self.secret.clone(), ports: Default::default() }
    }

    fn start(&self, rank: usize) -> Joining {
        start(self.job(rank), PATIENCE)
    }

    fn join_all(&self) -> Vec<Rendezvous> {
        let ranks: Vec<_> = (0..self.size).map(|rank| self.start(rank)).collect();
        ranks.into_iter().map(joined).collect()
    }

    /// A bare connection to the root, once it listens.
    fn dial(&self) -> TcpStream {
        let deadline = Deadline::after(PATIENCE);
        loop {
            if let Ok(stream) = TcpStream::connect(self.address) {
                stream.set_read_timeout(Some(PATIENCE)).unwrap();
                return stream;
            }
            assert!(!deadline.has_passed(), "the root never listened");
            thread::sleep(Duration::from_millis(1));
        }
    }

    /// Passes the handshake by hand. Gives the connection and the bytes that were sent.
    fn pose_as(&self, rank: usize, version: u32) -> (TcpStream, Vec<u8>) {
        self.pose_listening_at(0, rank, version)
    }

    fn pose_listening_at(&self, port: u16, rank: usize, version: u32) -> (TcpStream, Vec<u8>) {
        let mut stream = self.dial();
        let greeting = handshake::greeting(version, NO_TAG).unwrap();
        stream.write_all(&greeting).unwrap();
        let greetings = Greetings { rank: greeting, root: read(&mut stream, GREETING_BYTES) };
        let claim = greetings.claim(&self.secret, rank, self.size);
        stream.write_all(&claim).unwrap();
        assert!(greetings.is_accepted(&self.secret, &claim, &read(&mut stream, VERDICT_BYTES)));
        if version == VERSION {
            let join = Frame::Join(SocketAddr::new(self.address.ip(), port));
            stream.write_all(&join.encode()).unwrap();
        }
        (stream, [greetings.rank, claim].concat())
    }

    /// Listens in the root's place, and takes one connection.
    fn pose_as_root(&self) -> TcpStream {
        self.reservation.listen(1).unwrap();
        self.reservation.accept().unwrap().0.into()
    }
}

fn start(job: Job, timeout: Duration) -> Joining {
    thread::spawn(move || Rendezvous::join(&job, timeout))
}

fn joined(rank: Joining) -> Rendezvous {
    rank.join().unwrap().unwrap()
}

fn failure(rank: Joining) -> Error {
    rank.join().unwrap().unwrap_err()
}

/// Runs `work` on all of `ranks` at once.
fn on_each<T: Send>(
    ranks: &mut [Rendezvous],
    work: impl Fn(usize, &mut Rendezvous) -> T + Sync,
) -> Vec<T> {
    let work = &work;
    thread::scope(|scope| {
        let ranks = ranks.iter_mut().enumerate();
        let threads: Vec<_> = ranks.map(|(at, rank)| scope.spawn(move || work(at, rank))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

fn read(stream: &mut TcpStream, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    stream.read_exact(&mut bytes).unwrap();
    bytes
}

#[track_caller]
fn assert_says(error: &Error, words: &str) {
    assert!(error.to_string().contains(words), "{words:?} is not in: {error}");
}
