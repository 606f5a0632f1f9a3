//! Offloaded collectives. Some processes of a test's job are its clients, and the rest its servers.
//! `collectives::offloaded` compares their results.

mod faults;
mod requests;

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use weftlink::{Builder, Communicator, Result};

use crate::harness::{Fabric, Job, side_channel};

const MAX_QUEUE: usize = 12;

pub(crate) struct Cast {
    clients: usize,
    servers: usize,
    fabric: Fabric,
    killed: Option<usize>,
}

pub(crate) struct Client {
    /// The clients. Their ranks are those of the test's job, whose later ranks are the servers.
    pub(crate) world: Communicator,
    builder: Builder,
    server: String,
}

impl Client {
    pub(crate) fn offload(&self, communicator: &Communicator) -> Result<Communicator> {
        self.builder.clone().offload(communicator, &self.server)
    }
}

impl Cast {
    /// The clients take the servers in turn.
    pub(crate) fn new(clients: usize, servers: usize, fabric: Fabric) -> Self {
        Self { clients, servers, fabric, killed: None }
    }

    fn killing(self, process: usize) -> Self {
        Self { killed: Some(process), ..self }
    }

    pub(crate) fn run(self, body: impl FnOnce(&Client)) {
        let Self { clients, servers, fabric, killed } = self;
        Job::new(clients + servers, fabric).killing(killed).run_unstarted(|rank, builder| {
            if rank >= clients {
                return serve(
                    rank,
                    builder,
                    Vec::from_iter((0..clients).filter(|&it| Some(it) != killed)),
                );
            }
            let server = side_channel::read(&format!("server {}", clients + rank % servers));
            let world = builder.clone().size(clients).init().unwrap();
            body(&Client { world, builder, server });
            side_channel::announce(&format!("client {rank} has ended"));
        });
    }
}

fn serve(process: usize, builder: Builder, clients: Vec<usize>) {
    let server = builder.offload_server("127.0.0.1:0", MAX_QUEUE).unwrap();
    side_channel::write(&format!("server {process}"), &server.socket().to_string());
    let is_stopping = AtomicBool::new(false);
    std::thread::scope(|threads| {
        threads.spawn(|| server.run(&is_stopping));
        let has_ended =
            |rank: &usize| side_channel::has_happened(&format!("client {rank} has ended"));
        while !clients.iter().all(has_ended) {
            if side_channel::has_happened(&format!("kill {process}")) {
                side_channel::kill_this_rank();
            }
            is_stopping.store(side_channel::has_happened(&format!("end {process}")), Relaxed);
            std::thread::sleep(std::time::Duration::from_millis(10));
        }
        is_stopping.store(true, Relaxed);
    });
}
