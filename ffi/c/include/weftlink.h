/*
 * Weftlink's C API. Generated from ffi/c/src by `make header`: do not edit.
 *
 * A call returns WEFTLINK_OK, or a code for which weftlink_last_error() has the message. A buffer
 * may be NULL only if its length is 0. It may lie on the host, or on a CUDA or ROCm device whose
 * kernels have done with it. Unless the job was started as single-threaded, any thread may use its
 * handles, also while another blocks in one.
 *
 * A time is in milliseconds, and its name ends in `_ms`. Set a struct's `size` to its sizeof, and
 * what you do not need to zero, so that later releases can add fields.
 */

#ifndef WEFTLINK_H
#define WEFTLINK_H

#include <stddef.h>
#include <stdint.h>

/**
 * The colour of a rank that wants no part in a split.
 */
#define WEFTLINK_NO_COLOUR 18446744073709551615ull

/**
 * In place of an expert: a choice that goes nowhere, and adds nothing to its token's result.
 */
#define WEFTLINK_EXPERTS_MASKED -1

/**
 * The length of a weftlink_job_id.
 */
#define WEFTLINK_JOB_ID_BYTES 128

/**
 * The length of a weftlink_kv_ticket.
 */
#define WEFTLINK_KV_TICKET_BYTES 64

/**
 * The room for a pool's name, with its final zero.
 */
#define WEFTLINK_KV_NAME_BYTES 128

/**
 * As the source of a receive, any rank.
 */
#define WEFTLINK_ANY_SOURCE -1

/**
 * As the tag of a receive, any tag. No message can be sent with it.
 */
#define WEFTLINK_ANY_TAG 18446744073709551615ull

/**
 * The ranks of a job, or some of them, as one of them sees it.
 */
typedef struct weftlink_comm weftlink_comm;

/**
 * Takes tokens to the ranks of their experts, and brings the results back.
 *
 * Every rank starts the same dispatches and combines in the same order. Each is one call, or a send
 * half and a receive half. One dispatch and one combine may be under way at once. The buffers of a
 * call must not overlap, and are free when it returns. Any error fails the dispatcher for good, on
 * every rank. Threads that call it at once take turns.
 */
typedef struct weftlink_experts_dispatcher weftlink_experts_dispatcher;

/**
 * What one dispatch did: how the rows that it gave this rank are grouped, and the way back. The rows
 * are ordered by expert, then by the rank that they came from, and then by token. It holds no tokens,
 * and stays valid through later dispatches.
 */
typedef struct weftlink_experts_route weftlink_experts_route;

/**
 * One process's end of any number of KV-cache transfers, which belongs to no job. A thread of its own
 * accepts peers and moves pages.
 */
typedef struct weftlink_kv_agent weftlink_kv_agent;

/**
 * Pages that every peer of an agent can push to and pull from, by the pool's name.
 */
typedef struct weftlink_kv_pool weftlink_kv_pool;

/**
 * A push or a pull. Its pages here are safe to reuse once it is done, whether it has succeeded, failed
 * or been cancelled.
 */
typedef struct weftlink_kv_transfer weftlink_kv_transfer;

/**
 * Takes locks from one server, or from several that share the names. Any thread may use it.
 */
typedef struct weftlink_lock_client weftlink_lock_client;

/**
 * A lock that has been granted. One thread at a time may use it.
 */
typedef struct weftlink_lock_lease weftlink_lock_lease;

/**
 * A 64-bit number that a lock server keeps in memory, under a name.
 */
typedef struct weftlink_lock_object weftlink_lock_object;

/**
 * Serves locks and objects, on a thread of its own.
 */
typedef struct weftlink_lock_server weftlink_lock_server;

/**
 * A collective that has been planned, and can be started many times.
 */
typedef struct weftlink_persistent weftlink_persistent;

/**
 * Calls one server, and connects again after that has restarted. Any thread may use it.
 */
typedef struct weftlink_rpc_client weftlink_rpc_client;

/**
 * A remote call that is under way.
 */
typedef struct weftlink_rpc_pending weftlink_rpc_pending;

/**
 * A call that a handler has been given. It lasts until weftlink_rpc_reply() or weftlink_rpc_fail(),
 * one of which has to be called, at any time and from any thread.
 */
typedef struct weftlink_rpc_request weftlink_rpc_request;

/**
 * Serves remote calls, on threads of its own.
 */
typedef struct weftlink_rpc_server weftlink_rpc_server;

/**
 * Zeroed bytes on each rank, which every rank reaches, its own included, through the calls below.
 * Accesses that overlap, unless all are atomic or all are reads, need a flush and a message or
 * barrier between them. Between hosts the owner serves an access, during any of its own calls.
 */
typedef struct weftlink_window weftlink_window;

/**
 * WEFTLINK_OK, or a WEFTLINK_ERROR_ code. Later releases may add codes.
 */
typedef int weftlink_result;

/**
 * The type of a collective's elements.
 */
typedef int weftlink_data_type;

/**
 * How a reduction combines elements.
 */
typedef int weftlink_op;

/**
 * What the ranks of one job need to meet. Any host can read a copy of its bytes. Whoever has them
 * can join that job, so pass them as you would a password.
 */
typedef struct weftlink_job_id {
  /**
   * Opaque, and with a version.
   */
  uint8_t bytes[WEFTLINK_JOB_ID_BYTES];
} weftlink_job_id;

/**
 * Puts the `bytes` at every rank's `mine` into `all`, in order of rank, and returns 0. Any other
 * result fails the start.
 */
typedef int (*weftlink_allgather_callback)(const void *mine, void *all, size_t bytes, void *context);

/**
 * How to start. Zeros are the defaults.
 */
typedef struct weftlink_options {
  /**
   * Set this to `sizeof(weftlink_options)`.
   */
  size_t size;
  /**
   * NULL, or texts such as "WEFTLINK_BACKEND=tcp" and then a NULL. For this job, they take the
   * place of those variables.
   */
  const char *const *settings;
  /**
   * If it is not 0, the program promises that no two threads ever use the job's handles at once,
   * as with MPI_THREAD_SERIALIZED. Its calls then take no lock.
   */
  int single_threaded;
  /**
   * NULL, or an id from weftlink_make_id(). The job is then the id's, and not the launcher's.
   */
  const struct weftlink_job_id *id;
  /**
   * NULL, or the program's own allgather, in place of an id. weftlink_init_with() calls it twice
   * on every rank, on the caller's thread. No timeout applies to it.
   */
  weftlink_allgather_callback allgather;
  /**
   * What `allgather` is given.
   */
  void *context;
  /**
   * With an id or an allgather: this process's rank, from 0.
   */
  int rank;
  /**
   * With an id or an allgather: the number of ranks.
   */
  int ranks;
  /**
   * If it is not 0, strangers may read the id or the allgather's bytes on their way. Every rank
   * then needs WEFTLINK_SECRET or the user's key file too.
   */
  int public_channel;
  /**
   * For weftlink_make_id(). If it is not 0, every rank will be on this host, and rank 0 listens on
   * nothing that another host can reach.
   */
  int this_host_only;
} weftlink_options;

/**
 * Which collective a call is.
 */
typedef int weftlink_collective_kind;

/**
 * The user's own operation. It sets each of `count` elements of `right` to `left[i] op right[i]`,
 * and must be associative. Both lie in host memory. It runs on a thread that is in a Weftlink
 * call, outside Weftlink's locks, and must not throw.
 */
typedef void (*weftlink_user_op)(const void *left, void *right, size_t count, void *context);

/**
 * A collective with its buffers. Leave as zeros what a call does not need. Only the buffers and the
 * context have to outlast the call that it is given to.
 */
typedef struct weftlink_collective {
  /**
   * Set this to `sizeof(weftlink_collective)`.
   */
  size_t size;
  /**
   * What to do.
   */
  weftlink_collective_kind kind;
  /**
   * For a kind that has one.
   */
  int root;
  /**
   * The call is in place if the shorter of these is this rank's block of the longer.
   */
  const void *input;
  /**
   * A broadcast has only this.
   */
  void *output;
  /**
   * The elements of the vector, or of one block.
   */
  size_t count;
  /**
   * The elements' type. Zero is a byte.
   */
  weftlink_data_type data_type;
  /**
   * For a reduction.
   */
  weftlink_op op;
  /**
   * For a varying kind: the elements of each rank's block of the input.
   */
  const size_t *input_counts;
  /**
   * Where those blocks start, in elements. With NULL they follow each other.
   */
  const size_t *input_displacements;
  /**
   * The same, for the output.
   */
  const size_t *output_counts;
  /**
   * The same, for the output.
   */
  const size_t *output_displacements;
  /**
   * If it is not NULL, a reduction uses this and the next three in place of `data_type` and `op`.
   */
  weftlink_user_op user_op;
  /**
   * Its last argument.
   */
  void *context;
  /**
   * The size of its elements, from 1 to 65,536.
   */
  size_t element_bytes;
  /**
   * If it is 0, the left operand always comes from lower ranks than the right.
   */
  int commutative;
  /**
   * If it is not 0, WEFTLINK_F16 and WEFTLINK_BF16 are reduced as floats, and rounded once.
   */
  int accumulate_in_f32;
} weftlink_collective;

/**
 * An operation under way. Its buffers must be left alone until it has ended. It advances only
 * during calls on its job, and is waited for on the communicator that it, or its window, is of.
 */
typedef uint64_t weftlink_request;

/**
 * How the ranks find room for each other's tokens. The results are the same.
 */
typedef int weftlink_experts_mode;

/**
 * The form in which dispatched tokens travel.
 */
typedef int weftlink_experts_quantisation;

/**
 * A layer of experts. Every rank gives the same, except for its timeout. The fields after
 * `data_type` may be left as zeros.
 */
typedef struct weftlink_experts_config {
  /**
   * Set this to `sizeof(weftlink_experts_config)`.
   */
  size_t size;
  /**
   * How many there are, on all ranks together.
   */
  size_t experts;
  /**
   * The elements of a token.
   */
  size_t hidden;
  /**
   * The choices of a token.
   */
  size_t top_k;
  /**
   * WEFTLINK_F32, WEFTLINK_BF16 or WEFTLINK_F16.
   */
  weftlink_data_type data_type;
  /**
   * WEFTLINK_EXPERTS_LOW_LATENCY needs `max_tokens`.
   */
  weftlink_experts_mode mode;
  /**
   * The most tokens that one rank dispatches at a time.
   */
  size_t max_tokens;
  /**
   * What is combined is never quantised.
   */
  weftlink_experts_quantisation quantisation;
  /**
   * How many consecutive elements share a scale. Zero means 128.
   */
  size_t scale_group;
  /**
   * How many consecutive experts each rank has. With NULL they are spread evenly, and the first
   * ranks get one more where they do not divide.
   */
  const size_t *experts_per_rank;
  /**
   * Bounds each wait, in place of the job's timeout.
   */
  uint64_t timeout_ms;
} weftlink_experts_config;

/**
 * The sizes of a route.
 */
typedef struct weftlink_experts_route_info {
  /**
   * Set this to `sizeof(weftlink_experts_route_info)`.
   */
  size_t size;
  /**
   * How many tokens this rank dispatched, masked ones included.
   */
  size_t tokens;
  /**
   * How many rows it received.
   */
  size_t rows;
  /**
   * How many experts it has.
   */
  size_t experts;
  /**
   * How many rows each of them received. It lasts as long as the route.
   */
  const size_t *counts;
} weftlink_experts_route_info;

/**
 * What other agents connect with, as often as they like. They need the same secret too.
 */
typedef struct weftlink_kv_ticket {
  /**
   * Opaque, and with a version.
   */
  uint8_t bytes[WEFTLINK_KV_TICKET_BYTES];
} weftlink_kv_ticket;

/**
 * One of an agent's connections. It is not 0, and never names another.
 */
typedef uint64_t weftlink_kv_peer;

/**
 * What an agent's peer has done. Later releases may add kinds.
 */
typedef int weftlink_kv_event_kind;

/**
 * Which way a transfer goes, as the end that started it sees it.
 */
typedef int weftlink_kv_direction;

/**
 * Something that an agent's peer has done.
 */
typedef struct weftlink_kv_event {
  /**
   * Set this to `sizeof(weftlink_kv_event)`.
   */
  size_t size;
  /**
   * What it has done.
   */
  weftlink_kv_event_kind kind;
  /**
   * How its transfer has ended, or why its connection has. Unless this is WEFTLINK_OK,
   * weftlink_last_error() has the message.
   */
  weftlink_result result;
  /**
   * The peer.
   */
  weftlink_kv_peer peer;
  /**
   * For a transfer: the tag that the peer gave it.
   */
  uint64_t tag;
  /**
   * For a transfer: whether the peer pushed or pulled.
   */
  weftlink_kv_direction direction;
  /**
   * For a transfer: the name of the pool here.
   */
  char pool[WEFTLINK_KV_NAME_BYTES];
} weftlink_kv_event;

/**
 * The order of the tokens and the heads within a page.
 */
typedef int weftlink_kv_order;

/**
 * The shape of a pool. With zeros after `page_bytes`, a page is just that many bytes. Two pools can
 * swap pages if they agree on the planes, the tokens, the bytes of one head's token, and the model's
 * heads. The heads that both hold are moved.
 */
typedef struct weftlink_kv_layout {
  /**
   * Set this to `sizeof(weftlink_kv_layout)`.
   */
  size_t size;
  /**
   * The number of layers.
   */
  size_t layers;
  /**
   * The number of pages in each.
   */
  size_t pages;
  /**
   * The bytes of one page, with all its planes.
   */
  size_t page_bytes;
  /**
   * The bytes from one page to the next, if they are padded or the layers are interleaved.
   */
  size_t page_stride;
  /**
   * The planes of a page, such as 2 for keys and values.
   */
  size_t planes;
  /**
   * The tokens of a page.
   */
  size_t tokens;
  /**
   * The first of the model's heads that a page holds.
   */
  size_t first_head;
  /**
   * How many it holds.
   */
  size_t heads;
  /**
   * How many the model has, if that is more.
   */
  size_t model_heads;
  /**
   * The order of the tokens and the heads.
   */
  weftlink_kv_order order;
  /**
   * If it is not 0, a layer is `[plane][page]`, and not `[page][plane]`.
   */
  int planes_apart;
} weftlink_kv_layout;

/**
 * Pages of a pool here, each paired with a page of a peer's pool. Zeros are the defaults.
 */
typedef struct weftlink_kv_pages {
  /**
   * Set this to `sizeof(weftlink_kv_pages)`.
   */
  size_t size;
  /**
   * The pool here.
   */
  const struct weftlink_kv_pool *pool;
  /**
   * The name of the peer's.
   */
  const char *remote_pool;
  /**
   * The pages here.
   */
  const uint32_t *local;
  /**
   * The peer's, in the same order.
   */
  const uint32_t *remote;
  /**
   * The length of both lists.
   */
  size_t count;
  /**
   * How many layers to move. With 0 it is all, and both pools must have as many.
   */
  size_t layers;
  /**
   * With `layers`: the first one here.
   */
  size_t first_layer;
  /**
   * With `layers`: the first one at the peer.
   */
  size_t first_remote_layer;
  /**
   * With `notify`: what the peer's event says.
   */
  uint64_t tag;
  /**
   * If it is not 0, the peer gets one event when the transfer has ended there, well or badly.
   */
  int notify;
  /**
   * If it is not 0, each layer is held back until weftlink_kv_release_layers().
   */
  int layer_by_layer;
} weftlink_kv_pages;

/**
 * A lock server's state file, its limit, and its share of the names. Zeros are the defaults.
 */
typedef struct weftlink_lock_config {
  /**
   * Set this to `sizeof(weftlink_lock_config)`.
   */
  size_t size;
  /**
   * It is made if need be, and has to outlive the server. This has no default.
   */
  const char *state_file;
  /**
   * The longest lease to grant: a minute.
   */
  uint64_t max_lease_ms;
  /**
   * The server's place in its clients' list, from 1.
   */
  size_t shard;
  /**
   * The length of that list: 1.
   */
  size_t shards;
} weftlink_lock_config;

/**
 * How a lock is to be taken. Zeros are the defaults: exclusive, and waited for.
 */
typedef struct weftlink_lock_options {
  /**
   * Set this to `sizeof(weftlink_lock_options)`.
   */
  size_t size;
  /**
   * If it is not 0, any number of readers can hold it.
   */
  int shared;
  /**
   * If it is not 0, this request passes none that waits, and none passes it.
   */
  int fair;
  /**
   * If it is not 0, a lock that cannot be had now is WEFTLINK_ERROR_BUSY.
   */
  int try_only;
  /**
   * If it is not 0, the same client can take it again with the same number.
   */
  uint64_t reentrant_owner;
  /**
   * How long it is held unless it is renewed: 10 s.
   */
  uint64_t lease_ms;
  /**
   * How long to wait for it, in place of WEFTLINK_TIMEOUT.
   */
  uint64_t timeout_ms;
} weftlink_lock_options;

/**
 * Where memory lies.
 */
typedef int weftlink_vendor;

/**
 * A message that was received, or that waits to be.
 */
typedef struct weftlink_status {
  /**
   * Set this to `sizeof(weftlink_status)`.
   */
  size_t size;
  /**
   * The message's length.
   */
  size_t bytes;
  /**
   * Its tag.
   */
  uint64_t tag;
  /**
   * The rank that sent it.
   */
  int source;
} weftlink_status;

/**
 * How a tensor lies along one axis of a mesh: the dimension that is split there, from 0, or one of
 * the following.
 */
typedef int weftlink_reshard_placement;

/**
 * A grid of ranks, and how a tensor lies on it. A rank's shard is stored by itself, with the last
 * dimension varying fastest.
 */
typedef struct weftlink_reshard_layout {
  /**
   * Set this to `sizeof(weftlink_reshard_layout)`.
   */
  size_t size;
  /**
   * How many axes the mesh has.
   */
  size_t axis_count;
  /**
   * The size of each.
   */
  const size_t *axes;
  /**
   * One for each.
   */
  const weftlink_reshard_placement *placements;
  /**
   * The product of those sizes.
   */
  size_t rank_count;
  /**
   * With the last axis varying fastest.
   */
  const int *ranks;
  /**
   * If it is 0, 5 rows on 4 ranks are 2, 1, 1 and 1, as in OneFlow. Otherwise they are 2, 2, 1
   * and 0, as by `torch.chunk`.
   */
  int chunked;
} weftlink_reshard_layout;

/**
 * A tensor, where it is, and where it is to be. Only the buffers have to outlast the call that it
 * is given to.
 */
typedef struct weftlink_reshard_conversion {
  /**
   * Set this to `sizeof(weftlink_reshard_conversion)`.
   */
  size_t size;
  /**
   * How many dimensions the tensor has.
   */
  size_t dimensions;
  /**
   * The length of each in the whole tensor.
   */
  const size_t *shape;
  /**
   * The elements' type.
   */
  weftlink_data_type data_type;
  /**
   * The source's.
   */
  const struct weftlink_reshard_layout *from;
  /**
   * The destination's.
   */
  const struct weftlink_reshard_layout *to;
  /**
   * This rank's shard of the source. It is ignored if there is none.
   */
  const void *input;
  /**
   * The same, of the destination. It lies apart from the input.
   */
  void *output;
} weftlink_reshard_conversion;

/**
 * A remote call. Zeros are the defaults. It runs at most once.
 */
typedef struct weftlink_rpc_invocation {
  /**
   * Set this to `sizeof(weftlink_rpc_invocation)`.
   */
  size_t size;
  /**
   * The method's name.
   */
  const char *method;
  /**
   * Host memory that rides in the message. It is free again once the call has started.
   */
  const void *argument;
  /**
   * Its length.
   */
  size_t argument_bytes;
  /**
   * Memory that the handler may pull from, until the call has ended.
   */
  const void *input;
  /**
   * Its length.
   */
  size_t input_bytes;
  /**
   * Memory that the handler may push to, until the call has ended.
   */
  void *output;
  /**
   * Its length.
   */
  size_t output_bytes;
  /**
   * How long the call may take, in place of WEFTLINK_TIMEOUT.
   */
  uint64_t timeout_ms;
} weftlink_rpc_invocation;

/**
 * Where a call's reply goes.
 */
typedef struct weftlink_rpc_outcome {
  /**
   * Set this to `sizeof(weftlink_rpc_outcome)`.
   */
  size_t size;
  /**
   * Set this to host memory for the reply.
   */
  void *reply;
  /**
   * Set this to its length. A longer reply is dropped, as WEFTLINK_ERROR_MESSAGE_TOO_LARGE.
   */
  size_t capacity;
  /**
   * The reply's length.
   */
  size_t reply_bytes;
  /**
   * After a failure, 0 if the handler certainly did not run, and otherwise 1.
   */
  int may_have_run;
} weftlink_rpc_outcome;

/**
 * It may be called on several threads at once, and must not throw.
 */
typedef void (*weftlink_rpc_handler)(struct weftlink_rpc_request *request, void *context);

/**
 * One of a server's methods.
 */
typedef struct weftlink_rpc_method {
  /**
   * Set this to `sizeof(weftlink_rpc_method)`.
   */
  size_t size;
  /**
   * Its name.
   */
  const char *name;
  /**
   * Its handler.
   */
  weftlink_rpc_handler handler;
  /**
   * What the handler is given.
   */
  void *context;
  /**
   * If it is not 0, the handler runs on a worker and may block. Otherwise it runs on a polling
   * thread, whose other calls wait meanwhile.
   */
  int on_workers;
} weftlink_rpc_method;

/**
 * A server's methods and limits. Zeros are the defaults.
 */
typedef struct weftlink_rpc_service {
  /**
   * Set this to `sizeof(weftlink_rpc_service)`.
   */
  size_t size;
  /**
   * An array.
   */
  const struct weftlink_rpc_method *methods;
  /**
   * Its length.
   */
  size_t method_count;
  /**
   * How many threads poll: 1.
   */
  size_t threads;
  /**
   * How many workers there are: one for each CPU.
   */
  size_t workers;
  /**
   * How many unanswered calls a client may have: 128.
   */
  size_t max_calls_per_client;
  /**
   * How many a polling thread may have before it says WEFTLINK_ERROR_BUSY: 65,536.
   */
  size_t max_calls_per_thread;
  /**
   * The longest argument or reply: 1 MiB.
   */
  size_t max_message_bytes;
} weftlink_rpc_service;

/**
 * What a handler can know of its call.
 */
typedef struct weftlink_rpc_details {
  /**
   * Set this to `sizeof(weftlink_rpc_details)`.
   */
  size_t size;
  /**
   * It lasts as long as the request, and may have any alignment.
   */
  const void *argument;
  /**
   * Its length.
   */
  size_t argument_bytes;
  /**
   * How many bytes the client has lent to pull from.
   */
  size_t input_bytes;
  /**
   * How many it has lent to push to.
   */
  size_t output_bytes;
  /**
   * A number for the connection, which no other in this process has.
   */
  uint64_t client;
  /**
   * How long the caller will still wait.
   */
  uint64_t time_left_ms;
  /**
   * Not 0 if nobody wants the reply any more.
   */
  int is_cancelled;
} weftlink_rpc_details;

/**
 * What has passed between this process and one rank. A collective counts as its messages.
 */
typedef struct weftlink_counters {
  /**
   * Set this to `sizeof(weftlink_counters)`.
   */
  size_t size;
  /**
   * The sends that have been posted.
   */
  uint64_t messages_sent;
  /**
   * Their lengths.
   */
  uint64_t bytes_sent;
  /**
   * The messages that have arrived or been announced, whether or not they have been received.
   */
  uint64_t messages_received;
  /**
   * Their lengths.
   */
  uint64_t bytes_received;
  /**
   * How often a transport had no room for a post, which was then tried again.
   */
  uint64_t retries;
  /**
   * The sends that now wait for a connection, for credit or for room.
   */
  uint64_t queued_sends;
  /**
   * The receives that now wait for a message from this rank by name.
   */
  uint64_t posted_receives;
  /**
   * The messages that now wait for a receive.
   */
  uint64_t unmatched_messages;
  /**
   * How many rails lead to it: 0 until it is connected.
   */
  int rails;
} weftlink_counters;

/**
 * What has passed over one rail to a rank.
 */
typedef struct weftlink_rail_counters {
  /**
   * Set this to `sizeof(weftlink_rail_counters)`.
   */
  size_t size;
  /**
   * Whole messages, control messages, segments and writes.
   */
  uint64_t packets_sent;
  /**
   * Their payloads.
   */
  uint64_t bytes_sent;
  /**
   * The same in the other direction, and this process's reads.
   */
  uint64_t packets_received;
  /**
   * Their payloads.
   */
  uint64_t bytes_received;
  /**
   * The packets that were sent again on this rail, because their own had failed.
   */
  uint64_t retries;
  /**
   * How often it has failed while the rank lived.
   */
  uint64_t failures;
  /**
   * How often memory was registered for it.
   */
  uint64_t registrations;
  /**
   * The packets that are now kept until the rank acknowledges them.
   */
  uint64_t unacknowledged_packets;
  /**
   * 1 if it is in use now, and otherwise 0.
   */
  int is_up;
  /**
   * The backend and its device, such as "tcp/eth0", cut to fit.
   */
  char device[64];
} weftlink_rail_counters;

/**
 * As weftlink_barrier.
 */
#define WEFTLINK_BARRIER 0

/**
 * As weftlink_broadcast, on `output`.
 */
#define WEFTLINK_BROADCAST 1

/**
 * As weftlink_allreduce.
 */
#define WEFTLINK_ALLREDUCE 2

/**
 * As weftlink_reduce_scatter.
 */
#define WEFTLINK_REDUCE_SCATTER 3

/**
 * As weftlink_allgather.
 */
#define WEFTLINK_ALLGATHER 4

/**
 * As weftlink_alltoall.
 */
#define WEFTLINK_ALLTOALL 5

/**
 * As weftlink_reduce.
 */
#define WEFTLINK_REDUCE 6

/**
 * As weftlink_gather.
 */
#define WEFTLINK_GATHER 7

/**
 * As weftlink_scatter.
 */
#define WEFTLINK_SCATTER 8

/**
 * As weftlink_scan.
 */
#define WEFTLINK_SCAN 9

/**
 * As weftlink_exclusive_scan.
 */
#define WEFTLINK_EXCLUSIVE_SCAN 10

/**
 * A gather of `count` elements from each rank, into the root's `output_counts`.
 */
#define WEFTLINK_GATHER_VARYING 11

/**
 * A scatter of the root's `input_counts`, into `count` elements on each rank.
 */
#define WEFTLINK_SCATTER_VARYING 12

/**
 * An allgather of `count` elements, into `output_counts`, which all ranks give alike.
 */
#define WEFTLINK_ALLGATHER_VARYING 13

/**
 * A reduce-scatter of `input_counts`, which all ranks give alike, into `count` elements.
 */
#define WEFTLINK_REDUCE_SCATTER_VARYING 14

/**
 * An all-to-all of `input_counts` into `output_counts`. In place, the two must be the same.
 */
#define WEFTLINK_ALLTOALL_VARYING 15

/**
 * A dispatch exchanges counts first, and the buffers grow to what is sent.
 */
#define WEFTLINK_EXPERTS_THROUGHPUT 0

/**
 * Tokens are written at once, into room that each rank has set aside for `max_tokens` from every
 * other.
 */
#define WEFTLINK_EXPERTS_LOW_LATENCY 1

/**
 * As they are.
 */
#define WEFTLINK_EXPERTS_UNQUANTISED 0

/**
 * As `int8_t`, with a `float` scale for each group.
 */
#define WEFTLINK_EXPERTS_INT8 1

/**
 * As the OCP's E4M3, with a `float` scale for each group.
 */
#define WEFTLINK_EXPERTS_FP8 2

/**
 * Nothing, within the time.
 */
#define WEFTLINK_KV_NO_EVENT 0

/**
 * It has connected with the agent's ticket.
 */
#define WEFTLINK_KV_CONNECTED 1

/**
 * Its transfer has ended, and touches its pages here no more.
 */
#define WEFTLINK_KV_NOTIFIED 2

/**
 * Its connection has ended, whoever made it, and so have all its transfers.
 */
#define WEFTLINK_KV_DISCONNECTED 3

/**
 * From that end.
 */
#define WEFTLINK_KV_PUSH 0

/**
 * To that end.
 */
#define WEFTLINK_KV_PULL 1

/**
 * `[head][token][bytes]`, which vLLM calls HND.
 */
#define WEFTLINK_KV_HEADS_FIRST 0

/**
 * `[token][head][bytes]`, which vLLM calls NHD.
 */
#define WEFTLINK_KV_TOKENS_FIRST 1

/**
 * On the host.
 */
#define WEFTLINK_HOST 0

/**
 * On a GPU of NVIDIA's.
 */
#define WEFTLINK_CUDA 1

/**
 * On a GPU of AMD's.
 */
#define WEFTLINK_ROCM 2

/**
 * `int8_t`
 */
#define WEFTLINK_I8 0

/**
 * `uint8_t`
 */
#define WEFTLINK_U8 1

/**
 * `int16_t`
 */
#define WEFTLINK_I16 2

/**
 * `uint16_t`
 */
#define WEFTLINK_U16 3

/**
 * `int32_t`
 */
#define WEFTLINK_I32 4

/**
 * `uint32_t`
 */
#define WEFTLINK_U32 5

/**
 * `int64_t`
 */
#define WEFTLINK_I64 6

/**
 * `uint64_t`
 */
#define WEFTLINK_U64 7

/**
 * IEEE half precision
 */
#define WEFTLINK_F16 8

/**
 * bfloat16
 */
#define WEFTLINK_BF16 9

/**
 * `float`
 */
#define WEFTLINK_F32 10

/**
 * `double`
 */
#define WEFTLINK_F64 11

/**
 * `struct { int32_t value; uint32_t location; }`
 */
#define WEFTLINK_LOCATED_I32 12

/**
 * `struct { uint32_t value; uint32_t location; }`
 */
#define WEFTLINK_LOCATED_U32 13

/**
 * `struct { float value; uint32_t location; }`
 */
#define WEFTLINK_LOCATED_F32 14

/**
 * `struct { int64_t value; uint64_t location; }`
 */
#define WEFTLINK_LOCATED_I64 15

/**
 * `struct { uint64_t value; uint64_t location; }`
 */
#define WEFTLINK_LOCATED_U64 16

/**
 * `struct { double value; uint64_t location; }`
 */
#define WEFTLINK_LOCATED_F64 17

/**
 * The sum. Integers wrap.
 */
#define WEFTLINK_SUM 0

/**
 * The product. Integers wrap.
 */
#define WEFTLINK_PRODUCT 1

/**
 * The least, or NaN if any is.
 */
#define WEFTLINK_MIN 2

/**
 * The greatest, or NaN if any is.
 */
#define WEFTLINK_MAX 3

/**
 * Bitwise and, for integers.
 */
#define WEFTLINK_BIT_AND 4

/**
 * Bitwise or, for integers.
 */
#define WEFTLINK_BIT_OR 5

/**
 * Bitwise exclusive or, for integers.
 */
#define WEFTLINK_BIT_XOR 6

/**
 * 1 if no element is 0, for integers.
 */
#define WEFTLINK_LOGICAL_AND 7

/**
 * 1 if any element is not 0, for integers.
 */
#define WEFTLINK_LOGICAL_OR 8

/**
 * 1 if an odd number of elements are not 0, for integers.
 */
#define WEFTLINK_LOGICAL_XOR 9

/**
 * The sum, divided once by the number of ranks that went into it.
 */
#define WEFTLINK_AVERAGE 10

/**
 * The least of a WEFTLINK_LOCATED_ type, with the lowest location that has it.
 */
#define WEFTLINK_MIN_LOCATION 11

/**
 * The greatest of a WEFTLINK_LOCATED_ type, with the lowest location that has it.
 */
#define WEFTLINK_MAX_LOCATION 12

/**
 * A request with nothing left to wait for.
 */
#define WEFTLINK_REQUEST_DONE 0

/**
 * Each rank has the same values.
 */
#define WEFTLINK_RESHARD_BROADCAST -1

/**
 * The tensor is the sum of what the ranks have.
 */
#define WEFTLINK_RESHARD_PARTIAL_SUM -2

/**
 * It is the least.
 */
#define WEFTLINK_RESHARD_PARTIAL_MIN -3

/**
 * It is the greatest.
 */
#define WEFTLINK_RESHARD_PARTIAL_MAX -4

/**
 * Success.
 */
#define WEFTLINK_OK 0

/**
 * A null pointer, or a value that is out of range or does not suit the others.
 */
#define WEFTLINK_ERROR_ARGUMENT 1

/**
 * A rank is out of range.
 */
#define WEFTLINK_ERROR_RANK 2

/**
 * The ranks made different collective calls.
 */
#define WEFTLINK_ERROR_MISMATCH 3

/**
 * A message is larger than its receive. It waits for another.
 */
#define WEFTLINK_ERROR_MESSAGE_TOO_LARGE 4

/**
 * A rank has finished, died or become unreachable.
 */
#define WEFTLINK_ERROR_PEER_LOST 5

/**
 * A rank gave up its side of this transfer or collective, or has freed its window.
 */
#define WEFTLINK_ERROR_ABANDONED 6

/**
 * The call took longer than WEFTLINK_TIMEOUT or its handle's own, and was cancelled.
 */
#define WEFTLINK_ERROR_TIMEOUT 7

/**
 * A WEFTLINK_ variable is malformed.
 */
#define WEFTLINK_ERROR_SETTING 8

/**
 * A backend is unknown, or unavailable here.
 */
#define WEFTLINK_ERROR_BACKEND 9

/**
 * The job could not start.
 */
#define WEFTLINK_ERROR_START_UP 10

/**
 * The system or a GPU's runtime refused or is missing, or a resource ran out.
 */
#define WEFTLINK_ERROR_SYSTEM 11

/**
 * A fault in Weftlink itself.
 */
#define WEFTLINK_ERROR_INTERNAL 12

/**
 * The handle belongs to the process that this one was forked from.
 */
#define WEFTLINK_ERROR_FORKED 13

/**
 * A server is full or has just restarted, or a lock is taken. Nothing was done, so try again later.
 */
#define WEFTLINK_ERROR_BUSY 14

/**
 * The handler of a remote call has failed.
 */
#define WEFTLINK_ERROR_HANDLER 15

/**
 * A lease has been lost, or a lock server's object no longer exists.
 */
#define WEFTLINK_ERROR_GONE 16

/**
 * The program has given this up itself.
 */
#define WEFTLINK_ERROR_CANCELLED 17

/**
 * No connection could be made with a server or an agent, so nothing was done.
 */
#define WEFTLINK_ERROR_NO_CONNECTION 18

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

/**
 * Returns when every rank has called it.
 */
weftlink_result weftlink_barrier(const struct weftlink_comm *comm);

/**
 * Copies the root's `data` to every rank's.
 */
weftlink_result weftlink_broadcast(const struct weftlink_comm *comm,
                                   void *data,
                                   size_t bytes,
                                   int root);

/**
 * Combines the ranks' inputs of `count` elements. In place, `input` equals `output`.
 */
weftlink_result weftlink_allreduce(const struct weftlink_comm *comm,
                                   const void *input,
                                   void *output,
                                   size_t count,
                                   weftlink_data_type data_type,
                                   weftlink_op op);

/**
 * Combines the ranks' inputs, each of one block per rank, and gives rank r block r. In place,
 * `output` is this rank's block of `input`.
 */
weftlink_result weftlink_reduce_scatter(const struct weftlink_comm *comm,
                                        const void *input,
                                        void *output,
                                        size_t count_per_rank,
                                        weftlink_data_type data_type,
                                        weftlink_op op);

/**
 * Gives every rank all the ranks' inputs, in order. In place, `input` is this rank's block of
 * `output`.
 */
weftlink_result weftlink_allgather(const struct weftlink_comm *comm,
                                   const void *input,
                                   void *output,
                                   size_t bytes_per_rank);

/**
 * Sends block r of `input` to rank r, and fills block r of `output` from rank r. In place, `input`
 * equals `output`.
 */
weftlink_result weftlink_alltoall(const struct weftlink_comm *comm,
                                  const void *input,
                                  void *output,
                                  size_t bytes_per_rank);

/**
 * Combines the ranks' inputs, and gives the root the result. The others' `output` is ignored.
 */
weftlink_result weftlink_reduce(const struct weftlink_comm *comm,
                                const void *input,
                                void *output,
                                size_t count,
                                weftlink_data_type data_type,
                                weftlink_op op,
                                int root);

/**
 * Gives the root all the ranks' inputs, in order. The others' `output` is ignored.
 */
weftlink_result weftlink_gather(const struct weftlink_comm *comm,
                                const void *input,
                                void *output,
                                size_t bytes_per_rank,
                                int root);

/**
 * Gives rank r block r of the root's input. The others' `input` is ignored.
 */
weftlink_result weftlink_scatter(const struct weftlink_comm *comm,
                                 const void *input,
                                 void *output,
                                 size_t bytes_per_rank,
                                 int root);

/**
 * Gives rank r the inputs of ranks 0 to r, combined.
 */
weftlink_result weftlink_scan(const struct weftlink_comm *comm,
                              const void *input,
                              void *output,
                              size_t count,
                              weftlink_data_type data_type,
                              weftlink_op op);

/**
 * Gives rank r the inputs of ranks 0 to r - 1, combined. Rank 0's output is left as it is.
 */
weftlink_result weftlink_exclusive_scan(const struct weftlink_comm *comm,
                                        const void *input,
                                        void *output,
                                        size_t count,
                                        weftlink_data_type data_type,
                                        weftlink_op op);

/**
 * Makes a communicator of the same ranks, whose messages and collectives are apart from this
 * one's. It is a collective.
 */
weftlink_result weftlink_duplicate(const struct weftlink_comm *comm, struct weftlink_comm **made);

/**
 * Makes a duplicate that has these in place of WEFTLINK_REPRODUCIBLE and WEFTLINK_ALGORITHMS.
 * `algorithms` may be NULL.
 */
weftlink_result weftlink_tuned(const struct weftlink_comm *comm,
                               int reproducible,
                               const char *algorithms,
                               struct weftlink_comm **made);

/**
 * Makes a duplicate whose built-in collectives are run by `weftlink offload serve`, on a DPU or a
 * spare core. It is a collective, in which each rank names its own `server`, as "HOST" or
 * "HOST:PORT". Of the options, which may be NULL, only `settings` count.
 *
 * Its collectives advance while the program computes, and take only host memory. A timeout or a
 * cancellation fails all that are unfinished. Communicators that are made from it are not offloaded.
 */
weftlink_result weftlink_offload(const struct weftlink_comm *comm,
                                 const char *server,
                                 const struct weftlink_options *options,
                                 struct weftlink_comm **made);

/**
 * Puts the ranks that give the same colour in one communicator, in the order of their keys and
 * then of their ranks here. A rank with WEFTLINK_NO_COLOUR gets NULL. It is a collective.
 */
weftlink_result weftlink_split(const struct weftlink_comm *comm,
                               uint64_t colour,
                               int64_t key,
                               struct weftlink_comm **made);

/**
 * Makes the communicator of the ranks on this one's host. It is a collective.
 */
weftlink_result weftlink_split_by_host(const struct weftlink_comm *comm,
                                       struct weftlink_comm **made);

/**
 * Makes the communicator of these ranks, in this order. Only they call it, with the same list.
 */
weftlink_result weftlink_subset(const struct weftlink_comm *comm,
                                const int *ranks,
                                size_t count,
                                struct weftlink_comm **made);

/**
 * Runs a collective, and returns when this rank's part has ended.
 */
weftlink_result weftlink_run(const struct weftlink_comm *comm,
                             const struct weftlink_collective *collective);

/**
 * Starts a collective. All ranks start theirs in the same order, and may wait for them in any.
 */
weftlink_result weftlink_start(const struct weftlink_comm *comm,
                               const struct weftlink_collective *collective,
                               weftlink_request *request);

/**
 * Writes the name of the algorithm that a collective would use into `size` bytes. Nothing is sent.
 */
weftlink_result weftlink_algorithm(const struct weftlink_comm *comm,
                                   const struct weftlink_collective *collective,
                                   char *name,
                                   size_t size);

/**
 * Plans a collective on buffers that stay valid until it is freed. This is itself a collective. If
 * every rank's buffers are from weftlink_allocate, on one host, a direct form may be chosen.
 */
weftlink_result weftlink_persistent_create(const struct weftlink_comm *comm,
                                           const struct weftlink_collective *collective,
                                           struct weftlink_persistent **persistent);

/**
 * Starts it on what the input now holds. Its last request must have ended.
 */
weftlink_result weftlink_persistent_start(const struct weftlink_persistent *persistent,
                                          weftlink_request *request);

/**
 * Frees it. A request of it runs on. NULL is ignored.
 */
weftlink_result weftlink_persistent_free(struct weftlink_persistent *persistent);

/**
 * Makes this rank's dispatcher. It is a collective. If one rank's configuration is refused, or
 * differs from another's, they all fail.
 */
weftlink_result weftlink_experts_dispatcher_create(const struct weftlink_comm *comm,
                                                   const struct weftlink_experts_config *config,
                                                   struct weftlink_experts_dispatcher **dispatcher);

/**
 * Frees a dispatcher. It is not a collective, but between the halves of a call it fails the other
 * ranks'. NULL is ignored.
 */
weftlink_result weftlink_experts_dispatcher_free(struct weftlink_experts_dispatcher *dispatcher);

/**
 * Gives the first of this rank's experts, and how many it has.
 */
weftlink_result weftlink_experts_local(const struct weftlink_experts_dispatcher *dispatcher,
                                       size_t *first,
                                       size_t *count);

/**
 * Makes progress without waiting, and gives 1 if no receive half would now have to wait. Between
 * hosts, rows move only while their ranks are in this or some other Weftlink call.
 */
weftlink_result weftlink_experts_is_ready(struct weftlink_experts_dispatcher *dispatcher,
                                          int *ready);

/**
 * Fails the dispatcher on every rank, for one that cannot make its next call. The others' errors
 * show the `reason`.
 */
weftlink_result weftlink_experts_abort(struct weftlink_experts_dispatcher *dispatcher,
                                       const char *reason);

/**
 * Sends `count` tokens to their experts, and fills the start of `rows`, which has room for `capacity`,
 * with a row for each choice of one of this rank's. Quantised tokens are restored.
 *
 * Each token has `top_k` choices and weights. A choice is an expert, or WEFTLINK_EXPERTS_MASKED.
 * `top_k` rows for each token in the job are always enough.
 */
weftlink_result weftlink_experts_dispatch(struct weftlink_experts_dispatcher *dispatcher,
                                          const void *tokens,
                                          const int32_t *choices,
                                          const float *weights,
                                          size_t count,
                                          void *rows,
                                          size_t capacity,
                                          struct weftlink_experts_route **route);

/**
 * The send half of a dispatch. In the throughput mode it waits for every rank's counts, and in the
 * low-latency mode for nothing.
 */
weftlink_result weftlink_experts_dispatch_send(struct weftlink_experts_dispatcher *dispatcher,
                                               const void *tokens,
                                               const int32_t *choices,
                                               const float *weights,
                                               size_t count);

/**
 * Waits to learn how many rows the dispatch that is under way has for this rank.
 */
weftlink_result weftlink_experts_incoming_rows(struct weftlink_experts_dispatcher *dispatcher,
                                               size_t *rows);

/**
 * The receive half of a dispatch.
 */
weftlink_result weftlink_experts_dispatch_receive(struct weftlink_experts_dispatcher *dispatcher,
                                                  void *rows,
                                                  size_t capacity,
                                                  struct weftlink_experts_route **route);

/**
 * The same, for experts that compute in 8 bits. Each row has `hidden` values, and a scale for each
 * `scale_group` of them, or part of one.
 */
weftlink_result weftlink_experts_dispatch_receive_quantised(struct weftlink_experts_dispatcher *dispatcher,
                                                            void *values,
                                                            float *scales,
                                                            size_t capacity,
                                                            struct weftlink_experts_route **route);

/**
 * Takes the experts' `results`, a row for each of the route's, and fills the start of `output`, which
 * has room for `capacity`, with each of this rank's tokens' weighted sum. That of a masked token is
 * zeros. The bits are the same on every run.
 */
weftlink_result weftlink_experts_combine(struct weftlink_experts_dispatcher *dispatcher,
                                         const struct weftlink_experts_route *route,
                                         const void *results,
                                         void *output,
                                         size_t capacity);

/**
 * The send half of a combine. It waits for nothing.
 */
weftlink_result weftlink_experts_combine_send(struct weftlink_experts_dispatcher *dispatcher,
                                              const struct weftlink_experts_route *route,
                                              const void *results);

/**
 * The receive half of a combine.
 */
weftlink_result weftlink_experts_combine_receive(struct weftlink_experts_dispatcher *dispatcher,
                                                 void *output,
                                                 size_t capacity);

/**
 * Gives a route's sizes.
 */
weftlink_result weftlink_experts_route_describe(const struct weftlink_experts_route *route,
                                                struct weftlink_experts_route_info *info);

/**
 * Gives the rank that dispatched a row, its place in that rank's batch, and what a combine
 * multiplies its result by.
 */
weftlink_result weftlink_experts_route_origin(const struct weftlink_experts_route *route,
                                              size_t row,
                                              int *rank,
                                              size_t *token,
                                              float *weight);

/**
 * Frees a route, which a combine that is under way no longer needs. NULL is ignored.
 */
weftlink_result weftlink_experts_route_free(struct weftlink_experts_route *route);

/**
 * Makes another handle to the same communicator, whose blocking calls and waits end after
 * `timeout_ms`. Free it with weftlink_finish(). Communicators and windows that are made through it
 * have the job's timeout.
 */
weftlink_result weftlink_with_timeout(const struct weftlink_comm *comm,
                                      uint64_t timeout_ms,
                                      struct weftlink_comm **made);

/**
 * Fails every message and collective of the communicator, now and later, on every rank, with an error
 * that shows the `reason`. It ends no process. The ranks can then agree or shrink.
 */
weftlink_result weftlink_abort(const struct weftlink_comm *comm,
                               const char *reason);

/**
 * Every rank that lives calls this, and all get the same answer, even if more die meanwhile. It keeps
 * those bits of `*flags` that all survivors have set. `is_lost` is NULL, or has a place for each rank,
 * which gets 1 if that rank has died, finished or become unreachable, and otherwise 0.
 */
weftlink_result weftlink_agree(const struct weftlink_comm *comm,
                               uint64_t *flags,
                               int *is_lost);

/**
 * Makes the communicator of the ranks that are not lost, in the same order. Every rank that lives
 * calls it. One that dies just as they decide is still a member, and the survivors then shrink again.
 */
weftlink_result weftlink_shrink(const struct weftlink_comm *comm,
                                struct weftlink_comm **made);

/**
 * Gives the rank that a member has in the whole job. Errors and flight records name it by that.
 */
weftlink_result weftlink_job_rank(const struct weftlink_comm *comm, int rank, int *job_rank);

/**
 * Writes this rank's last collectives and unfinished requests under WEFTLINK_FLIGHT_DIR, as an error
 * does. `weftlink flight` reads those of a job together.
 */
weftlink_result weftlink_write_flight_record(const struct weftlink_comm *comm);

/**
 * The library's release, such as "1.2.3".
 */
const char *weftlink_version(void);

/**
 * Joins the job that the launcher or the WEFTLINK_ variables describe, or starts a job of one if
 * they describe none. On failure `*comm` is NULL.
 */
weftlink_result weftlink_init(struct weftlink_comm **comm);

/**
 * The same, with options.
 */
weftlink_result weftlink_init_with(const struct weftlink_options *options,
                                   struct weftlink_comm **comm);

/**
 * Makes the id of a new job, in the process that will be its rank 0. That process listens from now
 * until it starts with the id, which starts one job. Of the options, which may be NULL, only
 * `settings` and `this_host_only` count.
 */
weftlink_result weftlink_make_id(const struct weftlink_options *options,
                                 struct weftlink_job_id *id);

/**
 * Frees a communicator, which no other thread may be using. Freeing the last of a job's
 * communicators, windows and persistent collectives delivers what this rank has sent, and cancels
 * its receives. It is not a collective. NULL is ignored.
 *
 * It frees the communicator even when it reports a mismatch that no call has. To find one, a rank whose
 * last collective needed nothing of some others waits up to five seconds for them, at its last handle.
 */
weftlink_result weftlink_finish(struct weftlink_comm *comm);

/**
 * This process's rank, from 0; or -1 for NULL.
 */
int weftlink_rank(const struct weftlink_comm *comm);

/**
 * The number of ranks; or -1 for NULL.
 */
int weftlink_size(const struct weftlink_comm *comm);

/**
 * Writes the name of the backend that carries messages to `rank`, or "self", into `size` bytes.
 */
weftlink_result weftlink_backend(const struct weftlink_comm *comm,
                                 int rank,
                                 char *name,
                                 size_t size);

/**
 * Starts an agent. Its peers need its secret: WEFTLINK_SECRET, or else the user's key file. Of the
 * options, which may be NULL, only `settings` and `this_host_only` count.
 */
weftlink_result weftlink_kv_agent_create(const struct weftlink_options *options,
                                         struct weftlink_kv_agent **agent);

/**
 * Disconnects every peer, and frees an agent that no other thread is using. Its pools and its
 * transfers still have to be freed. NULL is ignored.
 */
weftlink_result weftlink_kv_agent_free(struct weftlink_kv_agent *agent);

/**
 * Gives the agent's ticket.
 */
weftlink_result weftlink_kv_agent_ticket(const struct weftlink_kv_agent *agent,
                                         struct weftlink_kv_ticket *ticket);

/**
 * Connects to the agent that has this ticket. Either end can then push and pull.
 */
weftlink_result weftlink_kv_connect(const struct weftlink_kv_agent *agent,
                                    const struct weftlink_kv_ticket *ticket,
                                    weftlink_kv_peer *peer);

/**
 * Ends a connection, and fails the transfers that either end has started. It returns when none of
 * them touches any page here.
 */
weftlink_result weftlink_kv_disconnect(const struct weftlink_kv_agent *agent,
                                       weftlink_kv_peer peer);

/**
 * Writes the name of the backend that carries a peer's pages into `size` bytes.
 */
weftlink_result weftlink_kv_backend(const struct weftlink_kv_agent *agent,
                                    weftlink_kv_peer peer,
                                    char *name,
                                    size_t size);

/**
 * Takes the oldest unread event, and waits up to `timeout_ms` for one.
 */
weftlink_result weftlink_kv_next_event(const struct weftlink_kv_agent *agent,
                                       uint64_t timeout_ms,
                                       struct weftlink_kv_event *event);

/**
 * Makes a pool of the program's memory. `layers` has the start of each layer, on the host or on a GPU.
 * That memory must stay valid until the pool has been freed.
 */
weftlink_result weftlink_kv_pool_register(const struct weftlink_kv_agent *agent,
                                          const char *name,
                                          const struct weftlink_kv_layout *layout,
                                          void *const *layers,
                                          struct weftlink_kv_pool **pool);

/**
 * Fails a pool's transfers, and frees it. When it returns, nothing touches the pool's memory. NULL is
 * ignored.
 */
weftlink_result weftlink_kv_pool_free(struct weftlink_kv_pool *pool);

/**
 * Takes back the pages that peers were to use under this tag. It fails their transfers that have it,
 * refuses all later ones, and returns when none touches the pool.
 */
weftlink_result weftlink_kv_revoke(const struct weftlink_kv_pool *pool,
                                   uint64_t tag);

/**
 * Starts to copy pages to a peer. If this call fails, the peer hears nothing. What is wrong at the
 * peer's end fails the transfer.
 */
weftlink_result weftlink_kv_push(const struct weftlink_kv_agent *agent,
                                 weftlink_kv_peer peer,
                                 const struct weftlink_kv_pages *pages,
                                 struct weftlink_kv_transfer **transfer);

/**
 * The same, from the peer.
 */
weftlink_result weftlink_kv_pull(const struct weftlink_kv_agent *agent,
                                 weftlink_kv_peer peer,
                                 const struct weftlink_kv_pages *pages,
                                 struct weftlink_kv_transfer **transfer);

/**
 * Lets the first `count` layers of a transfer go. The kernels that use their pages must have finished.
 */
weftlink_result weftlink_kv_release_layers(const struct weftlink_kv_transfer *transfer,
                                           size_t count);

/**
 * Waits until this end is done with the first `count` layers: a pull's have arrived, and a push's may
 * be overwritten. It gives the transfer's error if that ends before.
 */
weftlink_result weftlink_kv_wait_for_layers(const struct weftlink_kv_transfer *transfer,
                                            size_t count);

/**
 * Says whether a transfer has ended, so that weftlink_kv_wait() returns at once. `layers`, which may be
 * NULL, gets the number of layers that this end is done with.
 */
weftlink_result weftlink_kv_test(const struct weftlink_kv_transfer *transfer,
                                 int *done,
                                 size_t *layers);

/**
 * Waits until a transfer has ended, and gives its result. Success means that every page is at its
 * destination. A transfer times out when nothing has moved for WEFTLINK_TIMEOUT.
 */
weftlink_result weftlink_kv_wait(const struct weftlink_kv_transfer *transfer);

/**
 * Starts to give a transfer up, unless it has ended. It is done within about two seconds, also if the
 * peer has stalled.
 */
weftlink_result weftlink_kv_cancel(const struct weftlink_kv_transfer *transfer);

/**
 * Frees the handle. An unfinished transfer runs on, unless it still has layers to release, and is
 * then cancelled. NULL is ignored.
 */
weftlink_result weftlink_kv_transfer_free(struct weftlink_kv_transfer *transfer);

/**
 * Starts a lock server at "host:port". Port 0 is any. Of the options, which may be NULL, only
 * `settings` counts.
 */
weftlink_result weftlink_lock_server_create(const struct weftlink_options *options,
                                            const char *address,
                                            const struct weftlink_lock_config *config,
                                            struct weftlink_lock_server **server);

/**
 * Writes the server's "host:port" into `size` bytes.
 */
weftlink_result weftlink_lock_server_address(const struct weftlink_lock_server *server,
                                             char *address,
                                             size_t size);

/**
 * Shuts a lock server down, and frees it. NULL is ignored.
 */
weftlink_result weftlink_lock_server_free(struct weftlink_lock_server *server);

/**
 * Makes a client of the server at "host:port", or of all the shards, in order and separated by
 * commas. It connects on first use. Of the options, which may be NULL, only `settings` counts.
 */
weftlink_result weftlink_lock_client_create(const struct weftlink_options *options,
                                            const char *servers,
                                            struct weftlink_lock_client **client);

/**
 * Frees a client that no other thread is using. Its leases and objects go on. NULL is ignored.
 */
weftlink_result weftlink_lock_client_free(struct weftlink_lock_client *client);

/**
 * Takes up to 256 locks, all or none, and gives a lease for each. The options may be NULL.
 */
weftlink_result weftlink_lock_acquire(const struct weftlink_lock_client *client,
                                      const char *const *names,
                                      size_t count,
                                      const struct weftlink_lock_options *options,
                                      struct weftlink_lock_lease **leases);

/**
 * The fencing token, which is above that of every earlier grant of the lock. It is 0 for NULL.
 */
uint64_t weftlink_lock_token(const struct weftlink_lock_lease *lease);

/**
 * For how many milliseconds nobody else can be granted the lock. It is 0 once the lease is lost.
 */
uint64_t weftlink_lock_time_left_ms(const struct weftlink_lock_lease *lease);

/**
 * Makes a lease last for its whole length again. One that is lost is WEFTLINK_ERROR_GONE.
 */
weftlink_result weftlink_lock_renew(struct weftlink_lock_lease *lease);

/**
 * Releases these locks, frees their leases whatever the result, and sets each to NULL. One that had
 * been lost is WEFTLINK_ERROR_GONE.
 */
weftlink_result weftlink_lock_release(struct weftlink_lock_lease **leases, size_t count);

/**
 * Opens the object of this name. If there is none, it is made with the value `initial`.
 */
weftlink_result weftlink_lock_object_open(const struct weftlink_lock_client *client,
                                          const char *name,
                                          uint64_t initial,
                                          struct weftlink_lock_object **object);

/**
 * Adds to an object, and gives its old value. After its server's restart it is WEFTLINK_ERROR_GONE.
 */
weftlink_result weftlink_lock_object_fetch_add(const struct weftlink_lock_object *object,
                                               uint64_t value,
                                               uint64_t *old);

/**
 * Sets an object to `value` if it is `expected`, and gives its old value either way.
 */
weftlink_result weftlink_lock_object_compare_swap(const struct weftlink_lock_object *object,
                                                  uint64_t expected,
                                                  uint64_t value,
                                                  uint64_t *old);

/**
 * Removes an object from its server, for every client. The handle still has to be freed.
 */
weftlink_result weftlink_lock_object_remove(const struct weftlink_lock_object *object);

/**
 * Frees the handle, and leaves the object at its server. NULL is ignored.
 */
weftlink_result weftlink_lock_object_free(struct weftlink_lock_object *object);

/**
 * Allocates zeroed memory that the other ranks of this host can map. A large message to or from it
 * is copied only once. It takes whole pages and a few system calls, so keep it.
 */
weftlink_result weftlink_allocate(size_t bytes, void **memory);

/**
 * Allocates zeroed memory on a GPU, whose runtime is loaded and started if need be.
 */
weftlink_result weftlink_allocate_on_gpu(weftlink_vendor vendor,
                                         uint32_t ordinal,
                                         size_t bytes,
                                         void **memory);

/**
 * Frees what either of those gave. NULL is ignored.
 */
weftlink_result weftlink_free(void *memory);

/**
 * Counts the GPUs that this process may use. It loads and starts their runtime.
 */
weftlink_result weftlink_count_gpus(weftlink_vendor vendor, uint32_t *count);

/**
 * Says where an address lies. The ordinal of the host is 0. It loads no runtime.
 */
weftlink_result weftlink_locate(const void *address, weftlink_vendor *vendor, uint32_t *ordinal);

/**
 * Copies between buffers that lie apart, on the host or on one GPU, and waits for the end.
 */
weftlink_result weftlink_copy(void *target, const void *source, size_t bytes);

/**
 * Sends a message, and returns when `data` may be reused. That may be only after the message has
 * been received.
 */
weftlink_result weftlink_send(const struct weftlink_comm *comm,
                              const void *data,
                              size_t bytes,
                              int to,
                              uint64_t tag);

/**
 * Receives one message of at most `bytes` bytes. `status` may be NULL.
 */
weftlink_result weftlink_recv(const struct weftlink_comm *comm,
                              void *buffer,
                              size_t bytes,
                              int source,
                              uint64_t tag,
                              struct weftlink_status *status);

/**
 * Starts a send.
 */
weftlink_result weftlink_start_send(const struct weftlink_comm *comm,
                                    const void *data,
                                    size_t bytes,
                                    int to,
                                    uint64_t tag,
                                    weftlink_request *request);

/**
 * Starts a receive.
 */
weftlink_result weftlink_start_recv(const struct weftlink_comm *comm,
                                    void *buffer,
                                    size_t bytes,
                                    int source,
                                    uint64_t tag,
                                    weftlink_request *request);

/**
 * Waits for a message and describes it, without receiving it. `status` may be NULL.
 */
weftlink_result weftlink_probe(const struct weftlink_comm *comm,
                               int source,
                               uint64_t tag,
                               struct weftlink_status *status);

/**
 * The same without waiting. `*found` becomes 1 if there is a message, and otherwise 0.
 */
weftlink_result weftlink_try_probe(const struct weftlink_comm *comm,
                                   int source,
                                   uint64_t tag,
                                   int *found,
                                   struct weftlink_status *status);

/**
 * Waits for a request, and sets it to WEFTLINK_REQUEST_DONE whether it succeeds or fails.
 * `status` may be NULL, and means something only for a receive.
 */
weftlink_result weftlink_wait(const struct weftlink_comm *comm,
                              weftlink_request *request,
                              struct weftlink_status *status);

/**
 * Waits for `count` requests, and sets each to WEFTLINK_REQUEST_DONE. If one fails, the rest are
 * cancelled, so all their buffers are free either way.
 */
weftlink_result weftlink_wait_all(const struct weftlink_comm *comm,
                                  weftlink_request *requests,
                                  size_t count);

/**
 * Makes progress without waiting. If the request has ended, it does as weftlink_wait, so that
 * `*request` is WEFTLINK_REQUEST_DONE.
 */
weftlink_result weftlink_test(const struct weftlink_comm *comm,
                              weftlink_request *request,
                              struct weftlink_status *status);

/**
 * Gives a request up, and sets it to WEFTLINK_REQUEST_DONE. Its buffers are then free. It may have
 * ended already, and a message that it took is then lost. Cancelling a collective fails it, and the
 * later ones of its communicator, on every rank.
 */
weftlink_result weftlink_cancel(const struct weftlink_comm *comm, weftlink_request *request);

/**
 * Converts a tensor from one layout to another. It is a collective, so ranks that are in neither
 * mesh call it too. If only some ranks' arguments are bad, the others get WEFTLINK_ERROR_MISMATCH.
 */
weftlink_result weftlink_reshard(const struct weftlink_comm *comm,
                                 const struct weftlink_reshard_conversion *conversion);

/**
 * Starts the same.
 */
weftlink_result weftlink_start_reshard(const struct weftlink_comm *comm,
                                       const struct weftlink_reshard_conversion *conversion,
                                       weftlink_request *request);

/**
 * Gives the elements in a rank's shard of a tensor. Unless they are NULL, `starts` and `lengths` get
 * its part of each dimension. All are 0 for a rank that is not in the mesh.
 */
weftlink_result weftlink_reshard_shard(const struct weftlink_reshard_layout *layout,
                                       size_t dimensions,
                                       const size_t *shape,
                                       int rank,
                                       size_t *elements,
                                       size_t *starts,
                                       size_t *lengths);

/**
 * The message of this thread's last failed call, or "". It lasts until the next one fails.
 */
const char *weftlink_last_error(void);

/**
 * Connects to the server at "host:port". It needs that server's secret: WEFTLINK_SECRET, or else the
 * user's key file. Of the options, which may be NULL, only `settings` counts.
 */
weftlink_result weftlink_rpc_client_create(const struct weftlink_options *options,
                                           const char *server,
                                           struct weftlink_rpc_client **client);

/**
 * Frees a client that no other thread is using. Its pending calls go on. NULL is ignored.
 */
weftlink_result weftlink_rpc_client_free(struct weftlink_rpc_client *client);

/**
 * Makes a call, and blocks until it has ended. With no outcome, the reply is dropped.
 */
weftlink_result weftlink_rpc_call(const struct weftlink_rpc_client *client,
                                  const struct weftlink_rpc_invocation *invocation,
                                  struct weftlink_rpc_outcome *outcome);

/**
 * Makes a one-way call, which has no input and no output, and returns once it has been sent.
 */
weftlink_result weftlink_rpc_send(const struct weftlink_rpc_client *client,
                                  const struct weftlink_rpc_invocation *invocation);

/**
 * Starts a call, to be waited for or cancelled. It advances while any of its client's calls is
 * waited for or tested.
 */
weftlink_result weftlink_rpc_start(const struct weftlink_rpc_client *client,
                                   const struct weftlink_rpc_invocation *invocation,
                                   struct weftlink_rpc_pending **pending);

/**
 * Makes progress without waiting, and says whether weftlink_rpc_wait() would return at once.
 */
weftlink_result weftlink_rpc_test(struct weftlink_rpc_pending *pending, int *is_done);

/**
 * Blocks until a call has ended, and frees `pending`. The outcome may be NULL.
 */
weftlink_result weftlink_rpc_wait(struct weftlink_rpc_pending *pending,
                                  struct weftlink_rpc_outcome *outcome);

/**
 * The same without waiting: unless the call had ended, it fails as WEFTLINK_ERROR_CANCELLED.
 */
weftlink_result weftlink_rpc_cancel(struct weftlink_rpc_pending *pending,
                                    struct weftlink_rpc_outcome *outcome);

/**
 * Starts a server at "host:port". Port 0 is any. Of the options, which may be NULL, only `settings`
 * counts.
 */
weftlink_result weftlink_rpc_server_create(const struct weftlink_options *options,
                                           const char *address,
                                           const struct weftlink_rpc_service *service,
                                           struct weftlink_rpc_server **server);

/**
 * Writes the server's "host:port" into `size` bytes.
 */
weftlink_result weftlink_rpc_server_address(const struct weftlink_rpc_server *server,
                                            char *address,
                                            size_t size);

/**
 * Refuses new calls, waits up to `grace_ms` for the replies to those that have come, and frees the
 * server. After WEFTLINK_ERROR_TIMEOUT some have been cancelled, and their handlers may still be
 * running. NULL is ignored.
 */
weftlink_result weftlink_rpc_server_shutdown(struct weftlink_rpc_server *server, uint64_t grace_ms);

/**
 * Describes a call, as it is now.
 */
weftlink_result weftlink_rpc_describe(const struct weftlink_rpc_request *request,
                                      struct weftlink_rpc_details *details);

/**
 * Fills a buffer from the client's input, from `offset` on, and blocks meanwhile.
 */
weftlink_result weftlink_rpc_pull(const struct weftlink_rpc_request *request,
                                  size_t offset,
                                  void *buffer,
                                  size_t bytes);

/**
 * Writes to the client's output, from `offset` on, and blocks meanwhile.
 */
weftlink_result weftlink_rpc_push(const struct weftlink_rpc_request *request,
                                  size_t offset,
                                  const void *data,
                                  size_t bytes);

/**
 * Answers a call with a copy of some host memory, and frees the request. It never blocks.
 */
weftlink_result weftlink_rpc_reply(struct weftlink_rpc_request *request,
                                   const void *reply,
                                   size_t bytes);

/**
 * Fails a call as WEFTLINK_ERROR_HANDLER, with this text, and frees the request.
 */
weftlink_result weftlink_rpc_fail(struct weftlink_rpc_request *request, const char *cause);

/**
 * Reads the counters of this process's traffic with `rank`. It makes no progress.
 */
weftlink_result weftlink_get_counters(const struct weftlink_comm *comm,
                                      int rank,
                                      struct weftlink_counters *counters);

/**
 * Reads the counters of one rail to `rank`, from 0.
 */
weftlink_result weftlink_get_rail_counters(const struct weftlink_comm *comm,
                                           int rank,
                                           int rail,
                                           struct weftlink_rail_counters *counters);

/**
 * Sets the field `caller` in the trace events of the requests and collectives that this thread
 * starts from now on, so that they can be matched with the program's own. It is 0 at first.
 */
void weftlink_set_trace_label(uint64_t label);

/**
 * Makes a window in which this rank has `bytes` bytes. It is a collective, and the ranks' lengths
 * may differ.
 */
weftlink_result weftlink_window_create(const struct weftlink_comm *comm,
                                       size_t bytes,
                                       struct weftlink_window **window);

/**
 * Frees a window. It is not a collective, so call a barrier first. NULL is ignored.
 */
weftlink_result weftlink_window_free(struct weftlink_window *window);

/**
 * Gives the length of a rank's part.
 */
weftlink_result weftlink_window_bytes(const struct weftlink_window *window,
                                      int rank,
                                      size_t *bytes);

/**
 * Copies `data` to `offset` in a rank's part. It returns when `data` may be reused; the bytes are
 * sure to be there after a flush.
 */
weftlink_result weftlink_put(const struct weftlink_window *window,
                             const void *data,
                             size_t bytes,
                             int rank,
                             size_t offset);

/**
 * Fills `buffer` from `offset` in a rank's part.
 */
weftlink_result weftlink_get(const struct weftlink_window *window,
                             void *buffer,
                             size_t bytes,
                             int rank,
                             size_t offset);

/**
 * Starts a put.
 */
weftlink_result weftlink_start_put(const struct weftlink_window *window,
                                   const void *data,
                                   size_t bytes,
                                   int rank,
                                   size_t offset,
                                   weftlink_request *request);

/**
 * Starts a get.
 */
weftlink_result weftlink_start_get(const struct weftlink_window *window,
                                   void *buffer,
                                   size_t bytes,
                                   int rank,
                                   size_t offset,
                                   weftlink_request *request);

/**
 * Adds to the 64-bit word at `offset`, a multiple of 8, and gives its earlier value.
 */
weftlink_result weftlink_fetch_add(const struct weftlink_window *window,
                                   uint64_t addend,
                                   int rank,
                                   size_t offset,
                                   uint64_t *earlier);

/**
 * Stores `desired` in that word if it holds `expected`, and gives its earlier value either way.
 */
weftlink_result weftlink_compare_swap(const struct weftlink_window *window,
                                      uint64_t expected,
                                      uint64_t desired,
                                      int rank,
                                      size_t offset,
                                      uint64_t *earlier);

/**
 * Waits until every put that this rank has started to `rank` can be seen there.
 */
weftlink_result weftlink_flush(const struct weftlink_window *window, int rank);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* WEFTLINK_H */
