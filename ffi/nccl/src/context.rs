//! One communicator's endpoints, and the making of its comms.
//!
//! Each communicator has threads of its own, so with endpoints of its own it waits for no other's
//! lock, and loses no link when another is aborted.

use std::collections::HashMap;
use std::ffi::c_int;
use std::sync::{Arc, Mutex};

use weftlink_engine::{Connector, Listener, ListenerTicket};

use crate::failure::{Failure, Result};
use crate::handle::{Handle, Kind, Table};
use crate::port::Port;
use crate::registry::{self, Config, lock};

const TRAFFIC_CLASS: &str = "WEFTLINK_VERBS_TRAFFIC_CLASS";

pub(crate) struct Context {
    config: Config,
    connecting: Mutex<Table<Option<Connecting>>>,
    /// By device. Each is opened when it is first used.
    ports: Mutex<HashMap<c_int, Arc<Port>>>,
}

struct Connecting {
    connector: Connector,
    ticket: [u8; ListenerTicket::BYTES],
    port: Arc<Port>,
}

pub(crate) struct Listening {
    pub(crate) context: Handle,
    listener: Mutex<Listener>,
    port: Arc<Port>,
}

impl Context {
    pub(crate) fn new(mut config: Config, traffic_class: Option<c_int>) -> Self {
        let settings = &mut config.options.settings;
        if let (Some(class), Ok(None)) = (traffic_class, settings.text(TRAFFIC_CLASS)) {
            settings.set(TRAFFIC_CLASS, class.to_string());
        }
        Self { config, connecting: Mutex::default(), ports: Mutex::default() }
    }

    /// Whether it has no comm. The registry may be locked.
    pub(crate) fn is_idle(&self) -> bool {
        lock(&self.ports).values().all(|port| !port.has_comms())
    }

    fn port(&self, device: c_int) -> Result<Arc<Port>> {
        let (offers, name) =
            registry::with(|it| Ok((it.devices.offers(device)?, it.devices.describe(device)?)))?;
        let mut ports = lock(&self.ports);
        if let Some(port) = ports.get(&device) {
            return Ok(port.clone());
        }
        let Config { domain, options, wants_attendant, .. } = &self.config;
        let port = Port::open(domain.open_on(&offers, options)?, name, *wants_attendant)?;
        ports.insert(device, port.clone());
        Ok(port)
    }

    /// `own` is the handle of this context.
    pub(crate) fn listen(&self, own: Handle, device: c_int) -> Result<(Listening, ListenerTicket)> {
        let (port, Config { options, timeout, .. }) = (self.port(device)?, &self.config);
        let listener = Listener::new(port.endpoint(), options.local_ip, *timeout)?;
        let ticket = listener.ticket();
        Ok((Listening { context: own, listener: Mutex::new(listener), port }, ticket))
    }

    /// Starts to connect, or goes on with what `pending` names. Gives the comm, or null.
    pub(crate) fn connect(
        &self,
        device: c_int,
        ticket: &[u8; ListenerTicket::BYTES],
        pending: &mut Handle,
    ) -> Result<Handle> {
        let is_under_way = |table: &mut Table<Option<Connecting>>| {
            table.find(*pending).is_some_and(|connecting| connecting.ticket == *ticket)
        };
        if !is_under_way(&mut lock(&self.connecting)) {
            let (listener, port) = (ListenerTicket::from_bytes(ticket)?, self.port(device)?);
            let connector = Connector::new(port.endpoint(), &listener, self.config.timeout)?;
            let connecting = Connecting { connector, ticket: *ticket, port };
            *pending = lock(&self.connecting).insert(Kind::Connector, 0, connecting)?;
        }
        let mut table = lock(&self.connecting);
        let Connecting { connector, port, .. } =
            table.find(*pending).ok_or_else(|| pending.refused("connection handle"))?;
        let comm = match connector.poll() {
            Ok(None) => return Ok(Handle::NULL),
            Ok(Some((connection, ip))) => port.add_comm(Kind::SendComm, connection, ip),
            Err(error) => Err(Failure::from(error).at(port.name())),
        };
        table.remove(std::mem::take(pending));
        comm
    }
}

impl Listening {
    /// Gives a comm, or null.
    pub(crate) fn accept(&self) -> Result<Handle> {
        match lock(&self.listener).accept() {
            Ok(None) => Ok(Handle::NULL),
            Ok(Some((connection, ip))) => self.port.add_comm(Kind::RecvComm, connection, ip),
            Err(error) => Err(Failure::from(error).at(self.port.name())),
        }
    }
}
