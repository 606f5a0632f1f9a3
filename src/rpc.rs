//! Remote calls between processes that share no job.
//!
//! A [`Service`] has the methods, a [`Server`] runs them, and [`Client`]s come and go. A call runs at
//! most once, and its [`Error`] says whether it may have.
//!
//! ```
//! use weftlink::Builder;
//! use weftlink::rpc::{Config, Method, RunOn, Service};
//!
//! const ADD: Method<(i64, i64), i64> = Method::new("add");
//! const SUM: Method<(), u64> = Method::new("sum");
//!
//! let service = Service::new()
//!     .method(ADD, RunOn::Poller, |_, (a, b)| Ok(a.checked_add(b).ok_or("too large")?))
//!     .asynchronous(SUM, async |request, ()| {
//!         let (pulled, last) = request.start_pull(request.input_bytes() - 4, vec![0u8; 4]).await;
//!         pulled?;
//!         Ok(last.into_iter().map(u64::from).sum())
//!     });
//! let builder = Builder::new().secret("sixteen characters or more");
//! let server = builder.clone().rpc_server("127.0.0.1:0", service, &Config::new())?;
//!
//! let client = builder.rpc_client(&server.address().to_string())?;
//! assert_eq!(client.call(ADD, &(2, 3))?, 5);
//! assert_eq!(client.call(ADD, &(i64::MAX, 1)).unwrap_err().cause(), "too large");
//! assert_eq!(client.call_lending(SUM, &(), &vec![7u8; 1 << 20], &mut ())?, 28);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, UdpSocket};

use weftlink_engine::Endpoint;
use weftlink_services::resolve;
#[doc(hidden)]
pub use weftlink_services::rpc::Foreign;
use weftlink_services::rpc::Site;
pub use weftlink_services::rpc::{
    Call, Client, Config, Error, ErrorKind, HandlerError, LendingCall, Method, Readable, Request,
    Responder, Result, RunOn, Server, Service, Transfer, Writable,
};

use crate::Builder;

impl Builder {
    /// Starts a server of [remote calls](crate::rpc) at `host:port`. Port 0 is any, and the host
    /// `0.0.0.0` every interface. Its clients need its secret: `WEFTLINK_SECRET`, or else the user's
    /// key file.
    ///
    /// # Errors
    /// A malformed address, setting or limit, two methods of one name, a port that is taken, a key
    /// file that cannot be used, or a backend that is unknown or unavailable.
    pub fn rpc_server(
        self,
        address: &str,
        service: Service,
        config: &Config,
    ) -> crate::Result<Server> {
        self.at_site(address, |site| Server::start(site, service, config))
    }

    /// Connects to the [server](crate::rpc) at `host:port`.
    ///
    /// # Errors
    /// [`NoConnection`](crate::Error::NoConnection) if nothing listens there or it has another
    /// secret, [`Timeout`](crate::Error::Timeout), or as for [`rpc_server`](Self::rpc_server).
    pub fn rpc_client(self, server: &str) -> crate::Result<Client> {
        Client::connect(self.endpoint_towards(server)?, server, self.start_up_timeout()?)
    }

    pub(crate) fn at_site<T>(
        &self,
        address: &str,
        start: impl FnOnce(&Site<'_>) -> crate::Result<T>,
    ) -> crate::Result<T> {
        let (socket, ports) = (resolve(address)?[0], self.ports()?);
        let open_endpoint = &|| Ok(self.clone().open_endpoint_at(socket.ip())?.0);
        start(&Site { socket, ports, timeout: self.start_up_timeout()?, open_endpoint })
    }

    /// An endpoint at the address of this host that leads to a server.
    pub(crate) fn endpoint_towards(&self, server: &str) -> crate::Result<Endpoint> {
        let socket = resolve(server)?[0];
        let any: IpAddr = if socket.is_ipv4() {
            Ipv4Addr::UNSPECIFIED.into()
        } else {
            Ipv6Addr::UNSPECIFIED.into()
        };
        // It only looks the route up, and sends nothing.
        let routed =
            UdpSocket::bind((any, 0)).and_then(|it| it.connect(socket).and(it.local_addr()));
        Ok(self.clone().open_endpoint_at(routed.map_or(any, |own| own.ip()))?.0)
    }
}
