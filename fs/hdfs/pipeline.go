package hdfs

import (
	"bufio"
	"bytes"
	"context"
	"encoding/binary"
	"fmt"
	"hash/crc32"
	"io"
	"net"
	"slices"
	"strconv"
	"sync"
	"time"

	"google.golang.org/protobuf/encoding/protodelim"
	"google.golang.org/protobuf/proto"

	"github.com/ckpt/ckpt/fs/hdfs/internal/wire"
)

// Constants of Hadoop's data transfer protocol.
const (
	writeBlockOp      = "\x00\x1c\x50" // version 28, WRITE_BLOCK
	stageCreate       = 6
	checksumCRC32C    = 2
	statusSuccess     = 0
	heartbeatSequence = -1
	chunkSize         = 512 // bytes under one checksum
	// relayTime is how much longer each DataNode waits than the next in its pipeline,
	// so that the one before a silent node is the first to report it.
	relayTime = 5 * time.Second
)

const (
	packetSize = 256 << 10
	// packetsInFlight lets a file move 8 MiB for each round trip.
	packetsInFlight = 32
	// headerRoom holds a packet's lengths, header and checksums.
	headerRoom = 64 + packetSize/chunkSize*crc32.Size
)

// A packet is data, with room in front of it for what else is sent.
type packet []byte

func newPacket() packet { return make(packet, headerRoom, headerRoom+packetSize) }

func (p packet) data() []byte { return p[headerRoom:] }

// frame fills in the room in front of the data, and returns the bytes to send.
func (p packet) frame(header *wire.PacketHeader) ([]byte, error) {
	data := p.data()
	header.Size = new(int32(len(data)))
	headerSize, sumsSize := proto.Size(header), (len(data)+chunkSize-1)/chunkSize*crc32.Size
	start := headerRoom - sumsSize - headerSize - 6

	front := binary.BigEndian.AppendUint32(p[start:start], uint32(4+sumsSize+len(data)))
	front = binary.BigEndian.AppendUint16(front, uint16(headerSize))
	front, err := proto.MarshalOptions{}.MarshalAppend(front, header)
	table := crc32.MakeTable(crc32.Castagnoli)
	for chunk := range slices.Chunk(data, chunkSize) {
		front = binary.BigEndian.AppendUint32(front, crc32.Checksum(chunk, table))
	}
	return p[start:], err
}

// A pipeline sends one block to a chain of DataNodes. It is not repaired: after a
// failure the file is written again.
type pipeline struct {
	block       *wire.LocatedBlock
	conn        net.Conn
	replies     *bufio.Reader
	size        int64
	sent, acked int64 // packets

	writing sync.Mutex // guards out, which heartbeats use too
	out     io.Writer
	stop    context.CancelFunc // ends the heartbeats
}

// openPipeline connects to a new block's DataNodes. If one of them is the reason for
// a failure, it is returned.
func openPipeline(s *session, block *wire.LocatedBlock) (_ *pipeline, culprit *wire.DataNode, err error) {
	nodes, settings := block.GetNodes(), s.pool.settings
	timeout := settings.timeout
	if len(nodes) > 1 {
		timeout += time.Duration(len(nodes)) * relayTime
	}
	dial, err := secureDial(s.client, func(_ context.Context, network, address string) (net.Conn, error) {
		return s.dial(network, address, timeout, func() {})
	}, block.GetToken())
	if err != nil {
		return nil, nil, err
	}
	conn, err := dial(s.ctx, "tcp", addressOf(nodes[0], settings.client.UseDatanodeHostname))
	if err != nil {
		return nil, nodes[0], err
	}
	ctx, stop := context.WithCancel(s.ctx)
	p := &pipeline{block: block, conn: conn, replies: bufio.NewReader(conn), out: inPlaceWriter(conn), stop: stop}
	culprit, err = p.shakeHands(s.client.Name())
	if err != nil {
		p.close()
		return nil, culprit, err
	}
	go p.sendHeartbeats(ctx, settings.heartbeat)
	return p, nil, nil
}

func addressOf(node *wire.DataNode, byName bool) string {
	host := node.GetId().GetIp()
	if byName {
		host = node.GetId().GetHost()
	}
	return net.JoinHostPort(host, strconv.Itoa(int(node.GetId().GetPort())))
}

func (p *pipeline) shakeHands(client string) (culprit *wire.DataNode, err error) {
	nodes := p.block.GetNodes()
	request := bytes.NewBufferString(writeBlockOp)
	if _, err := protodelim.MarshalTo(request, writeRequest(p.block, client)); err != nil {
		return nil, err
	}
	if err := p.write(request.Bytes()); err != nil {
		return nodes[0], err
	}
	var reply wire.WriteBlockReply
	if err := protodelim.UnmarshalFrom(p.replies, &reply); err != nil {
		return nodes[0], err
	}
	if reply.GetStatus() == statusSuccess {
		return nil, nil
	}
	culprit = nodes[0]
	for _, node := range nodes {
		if link := reply.GetFirstBadLink(); link == addressOf(node, false) || link == addressOf(node, true) {
			culprit = node
		}
	}
	return culprit, fmt.Errorf("DataNode %s takes no block: status %d %s", addressOf(culprit, false), reply.GetStatus(), reply.GetMessage())
}

func writeRequest(block *wire.LocatedBlock, client string) *wire.WriteBlock {
	request := &wire.WriteBlock{
		Header:       &wire.WriteBlock_Header{Access: &wire.WriteBlock_Access{Block: block.Block, Token: block.Token}, Client: &client},
		Targets:      block.Nodes[1:],
		Stage:        proto.Int32(stageCreate),
		PipelineSize: new(uint32(len(block.Nodes))),
		Checksum:     &wire.WriteBlock_Checksum{Type: proto.Int32(checksumCRC32C), ChunkSize: proto.Uint32(chunkSize)},
		// These matter only to a repair, but must be sent.
		MinBytesReceived: new(uint64), MaxBytesReceived: new(uint64), LatestGenerationStamp: new(uint64),
	}
	if types := block.StorageTypes; len(types) > 0 {
		request.StorageType, request.TargetStorageTypes = &types[0], types[1:]
	}
	if ids := block.StorageIds; len(ids) > 0 {
		request.StorageId, request.TargetStorageIds = &ids[0], ids[1:]
	}
	return request
}

// send may overwrite the packet. Only a block's last data may end within a chunk.
func (p *pipeline) send(data packet) error {
	if err := p.sendPacket(data, false); err != nil {
		return err
	}
	return p.awaitAcks(packetsInFlight - 1)
}

// finish returns once every DataNode has the whole block on its disk.
func (p *pipeline) finish() (*wire.Block, error) {
	p.stop()
	if err := p.sendPacket(make(packet, headerRoom), true); err != nil {
		return nil, err
	}
	if err := p.awaitAcks(0); err != nil {
		return nil, err
	}
	p.block.Block.Size = new(uint64(p.size))
	return p.block.Block, nil
}

func (p *pipeline) sendPacket(data packet, last bool) error {
	message, err := data.frame(&wire.PacketHeader{Offset: new(p.size), Sequence: new(p.sent), Last: &last, Sync: &last})
	if err != nil {
		return err
	}
	p.size += int64(len(data.data()))
	p.sent++
	return p.write(message)
}

// awaitAcks waits until no more than some packets are unacknowledged.
func (p *pipeline) awaitAcks(unacked int64) error {
	for p.sent-p.acked > unacked {
		var ack wire.Ack
		if err := protodelim.UnmarshalFrom(p.replies, &ack); err != nil {
			return err
		}
		for i, status := range ack.Statuses {
			if status != statusSuccess {
				return fmt.Errorf("DataNode %d of the %d that take a block failed: status %d", i+1, len(p.block.Nodes), status)
			}
		}
		switch ack.GetSequence() {
		case heartbeatSequence:
		case p.acked:
			p.acked++
		default:
			return fmt.Errorf("the DataNodes acknowledged packet %d in place of %d", ack.GetSequence(), p.acked)
		}
	}
	return nil
}

// sendHeartbeats keeps the DataNodes from hanging up on a slow write function.
func (p *pipeline) sendHeartbeats(ctx context.Context, interval time.Duration) {
	for {
		select {
		case <-ctx.Done():
			return
		case <-time.After(interval):
		}
		header := &wire.PacketHeader{Offset: new(int64), Sequence: proto.Int64(heartbeatSequence), Last: new(bool)}
		if message, err := make(packet, headerRoom).frame(header); err != nil || p.write(message) != nil {
			p.close() // so that the next packet fails
		}
	}
}

func (p *pipeline) write(message []byte) error {
	p.writing.Lock()
	defer p.writing.Unlock()
	_, err := p.out.Write(message)
	return err
}

func (p *pipeline) close() {
	p.stop()
	_ = p.conn.Close() // only acknowledgements count
}
