/*
 * Weftlink's C API. Generated from ffi/c/src by `make header`: do not edit.
 *
 * A call returns WEFTLINK_OK, or a code for which weftlink_last_error() has the message. A buffer
 * may be NULL only if its length is 0. Any thread may use a communicator, also while another
 * blocks in it.
 */

#ifndef WEFTLINK_H
#define WEFTLINK_H

#include <stddef.h>
#include <stdint.h>

/**
 * As the source of a receive, any rank.
 */
#define WEFTLINK_ANY_SOURCE -1

/**
 * As the tag of a receive, any tag. No message can be sent with it.
 */
#define WEFTLINK_ANY_TAG 18446744073709551615ull

/**
 * The ranks of a job, as one of them sees it.
 */
typedef struct weftlink_comm weftlink_comm;

/**
 * WEFTLINK_OK, or a WEFTLINK_ERROR_ code. Later releases may add codes.
 */
typedef int weftlink_result;

/**
 * The type of a reduction's elements.
 */
typedef int weftlink_type;

/**
 * How a reduction combines elements.
 */
typedef int weftlink_op;

/**
 * A message that was received.
 */
typedef struct weftlink_status {
  /**
   * Set this to `sizeof(weftlink_status)`, so that later releases can add fields.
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
 * An operation under way. Its buffer must be left alone until it has been waited for.
 */
typedef uint64_t weftlink_request;

/**
 * What has passed between this process and one rank. A collective counts as its messages.
 */
typedef struct weftlink_counters {
  /**
   * Set this to `sizeof(weftlink_counters)`, so that later releases can add fields.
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
 * A request with nothing left to wait for.
 */
#define WEFTLINK_REQUEST_DONE 0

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
 * A rank gave up its side of this transfer or collective.
 */
#define WEFTLINK_ERROR_ABANDONED 6

/**
 * The call took longer than WEFTLINK_TIMEOUT, and was cancelled.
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
 * The system refused, or a resource ran out.
 */
#define WEFTLINK_ERROR_SYSTEM 11

/**
 * A fault in Weftlink itself.
 */
#define WEFTLINK_ERROR_INTERNAL 12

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
                                   weftlink_type data_type,
                                   weftlink_op op);

/**
 * Combines the ranks' inputs, each of one block per rank, and gives rank r block r. In place,
 * `output` is this rank's block of `input`.
 */
weftlink_result weftlink_reduce_scatter(const struct weftlink_comm *comm,
                                        const void *input,
                                        void *output,
                                        size_t count_per_rank,
                                        weftlink_type data_type,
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
 * Joins the job that the WEFTLINK_ variables describe, or starts a job of one if they describe
 * none. On failure `*comm` is NULL.
 */
weftlink_result weftlink_init(struct weftlink_comm **comm);

/**
 * Delivers what this rank has sent, cancels its receives, and frees the communicator, which no
 * other thread may be using. It is not a collective. NULL is ignored.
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
 * Starts a send. Operations advance only during calls on the communicator.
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
 * The message of this thread's last failed call, or "". It lasts until the next one fails.
 */
const char *weftlink_last_error(void);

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

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* WEFTLINK_H */
