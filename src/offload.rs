//! Handing collectives to a server.

use weftlink_collectives::Communicator;
use weftlink_offload::Server;

#[cfg(doc)]
use crate::Error;
use crate::{Builder, Result};

impl Builder {
    /// Makes a [`duplicate`](Communicator::duplicate) whose built-in collectives are run by
    /// `weftlink offload serve`, on a DPU or a spare core. It is a collective, in which each rank
    /// names its own `server`, as `HOST` or `HOST:PORT`. Both ends need the same `WEFTLINK_SECRET`, or
    /// else the same key file.
    ///
    /// Its collectives advance while this process computes, and take only host memory. Its messages,
    /// its reductions with a [`UserOp`](crate::UserOp), and the communicators that are made from it
    /// are not offloaded. A timeout or a cancellation fails all of its unfinished collectives.
    ///
    /// ```no_run
    /// use weftlink::{Builder, Collective, Op, SharedBuffer};
    ///
    /// let world = weftlink::init()?;
    /// let offloaded = Builder::new().offload(&world, "dpu0:9999")?;
    /// let gradients = SharedBuffer::<f32>::zeroed(1 << 20)?;
    /// let request = offloaded.start(&Collective::allreduce(Op::Sum), gradients);
    /// // Compute, and make no call.
    /// let (result, gradients) = request.wait();
    /// result?;
    /// # Ok::<(), weftlink::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::NoConnection`] or [`Error::Argument`] on a rank that cannot use its server, and then
    /// [`Error::Abandoned`] on the others. Otherwise as for `duplicate`.
    pub fn offload(self, communicator: &Communicator, server: &str) -> Result<Communicator> {
        self.offload_at_depth(communicator, Ok(server), 1)
    }

    /// The same, on a server that takes `depth` collectives at once. A rank with an error of its own
    /// takes part too, so that the others do not wait for it.
    #[doc(hidden)]
    pub fn offload_at_depth(
        self,
        communicator: &Communicator,
        server: Result<&str>,
        depth: usize,
    ) -> Result<Communicator> {
        weftlink_offload::attach(communicator, server, depth, |ip| Ok(self.open_endpoint_at(ip)?.0))
    }

    /// What `weftlink offload serve` runs.
    #[doc(hidden)]
    pub fn offload_server(self, listen: &str, max_queue: usize) -> Result<Server> {
        let socket = weftlink_offload::resolve(listen)?[0];
        Server::new(
            socket,
            max_queue,
            Box::new(move || Ok(self.clone().open_endpoint_at(socket.ip())?.0)),
        )
    }
}
