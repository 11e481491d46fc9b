// Package hdfstest starts private HDFS clusters on loopback, for tests that kill
// or reconfigure servers. CKPT_TEST_HADOOP names a folder with a JDK 8 in bin/ and
// the Hadoop 2.7 jars in jars/, such as scripts/services.sh installs.
package hdfstest

import (
	"bytes"
	_ "embed"
	"encoding/xml"
	"fmt"
	"maps"
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/internal/testing/testenv"
)

// BlockSize is the block size of every cluster. It is small so that small files
// have many blocks.
const BlockSize = 1 << 20

//go:embed Server.java
var serverSource []byte

// A Cluster is a set of server processes that end with the test.
type Cluster struct {
	ConfDir   string // holds the configuration for clients
	URL       string // of the root folder
	NameNodes []*Server
	DataNodes []*Server

	t      testing.TB
	hadoop string
	dir    string
	conf   map[string]string
	env    []string // added for every Java process
	flags  []string // likewise
}

// StartHA starts the nameservice "ha": two NameNodes, of which the first is
// active, and three DataNodes that keep two copies of each block. As by
// Hadoop's default, a dead DataNode is offered to writers for ten minutes.
func StartHA(t testing.TB) *Cluster {
	c := newCluster(t, "hdfs://ha")
	maps.Copy(c.conf, map[string]string{
		"dfs.nameservices":                      "ha",
		"dfs.ha.namenodes.ha":                   "nn0,nn1",
		"dfs.ha.standby.checkpoints":            "false",
		"dfs.namenode.shared.edits.dir":         "file://" + filepath.Join(c.dir, "edits"),
		"dfs.client.failover.proxy.provider.ha": "org.apache.hadoop.hdfs.server.namenode.ha.ConfiguredFailoverProxyProvider",
		"dfs.replication":                       "2",
		"dfs.encryption.key.provider.uri":       "jceks://file" + filepath.Join(c.dir, "keys.jceks"),
	})
	c.flags = []string{"-Djceks.key.serialFilter=*"} // or the JDK refuses Hadoop's key store
	for _, id := range []string{"nn0", "nn1"} {
		c.conf["dfs.namenode.rpc-address.ha."+id] = freeAddress(t)
		c.conf["dfs.namenode.http-address.ha."+id] = freeAddress(t)
	}
	c.start(2, 3)
	c.NameNodes[0].Activate(t)
	return c
}

func newCluster(t testing.TB, url string) *Cluster {
	c := &Cluster{URL: url, t: t, hadoop: testenv.Need(t, "CKPT_TEST_HADOOP"), dir: t.TempDir()}
	c.ConfDir = filepath.Join(c.dir, "client")
	c.conf = map[string]string{
		"fs.defaultFS":                          url,
		"dfs.blocksize":                         strconv.Itoa(BlockSize),
		"dfs.replication":                       "1",
		"dfs.heartbeat.interval":                "1",
		"dfs.webhdfs.enabled":                   "false", // its jars are missing
		"dfs.namenode.http-address":             "127.0.0.1:0",
		"dfs.namenode.safemode.extension":       "0",
		"dfs.namenode.replication.considerLoad": "false",
		"dfs.datanode.hostname":                 "localhost",
		"dfs.datanode.address":                  "127.0.0.1:0",
		"dfs.datanode.ipc.address":              "127.0.0.1:0",
		"dfs.datanode.http.address":             "127.0.0.1:0",
	}
	return c
}

// start returns once every NameNode knows every DataNode.
func (c *Cluster) start(namenodes, datanodes int) {
	t := c.t
	WriteConf(t, c.ConfDir, c.conf)
	// The servers insist on web UI folders, which the jars leave out.
	for _, app := range []string{"hdfs", "datanode", "static"} {
		require.NoError(t, os.MkdirAll(filepath.Join(c.dir, "webapps", app), 0o755))
	}
	writeFile(t, filepath.Join(c.dir, "log4j.properties"), `log4j.rootLogger=WARN,err
log4j.appender.err=org.apache.log4j.ConsoleAppender
log4j.appender.err.target=System.err
log4j.appender.err.layout=org.apache.log4j.TTCCLayout
`)
	source := filepath.Join(c.dir, "Server.java")
	writeFile(t, source, string(serverSource))
	run(t, exec.Command(filepath.Join(c.hadoop, "bin", "javac"), "-J-XX:TieredStopAtLevel=1", "-proc:none",
		"-cp", filepath.Join(c.hadoop, "jars", "*"), source))

	homes := make([]string, namenodes)
	for i := range homes {
		homes[i] = c.home(fmt.Sprint("nn", i))
	}
	run(t, c.java(homes[0], "org.apache.hadoop.hdfs.server.namenode.NameNode", "-format", "-nonInteractive"))
	for _, home := range homes[1:] {
		require.NoError(t, os.CopyFS(filepath.Join(home, "dfs"), os.DirFS(filepath.Join(homes[0], "dfs"))))
	}
	for _, home := range homes {
		c.NameNodes = append(c.NameNodes, c.startServer("namenode", home))
	}
	for i := range datanodes {
		c.DataNodes = append(c.DataNodes, c.startServer("datanode", c.home(fmt.Sprint("dn", i))))
	}
	deadline := time.Now().Add(3 * time.Minute)
	for _, namenode := range c.NameNodes {
		for namenode.ask(t, "datanodes") != strconv.Itoa(datanodes) {
			require.True(t, time.Now().Before(deadline), "the DataNodes did not register:\n%s", c.DataNodes[0].log())
			time.Sleep(50 * time.Millisecond)
		}
	}
}

// home makes the folder that holds one server's configuration, data and log.
func (c *Cluster) home(id string) string {
	home := filepath.Join(c.dir, id)
	conf := maps.Clone(c.conf)
	conf["hadoop.tmp.dir"], conf["dfs.ha.namenode.id"] = home, id
	WriteConf(c.t, home, conf)
	return home
}

func (c *Cluster) java(confDir string, args ...string) *exec.Cmd {
	classpath := confDir + ":" + c.dir + ":" + filepath.Join(c.hadoop, "jars", "*")
	cmd := exec.Command(filepath.Join(c.hadoop, "bin", "java"),
		"-Xmx256m", "-Xverify:none", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1", "-XX:-UsePerfData",
		"-Djava.net.preferIPv4Stack=true", "-Dfile.encoding=UTF-8", "-Djava.io.tmpdir="+c.dir, "-cp", classpath)
	cmd.Args = append(append(cmd.Args, c.flags...), args...)
	cmd.Env = append(append(os.Environ(), "LC_ALL=C.UTF-8"), c.env...)
	return cmd
}

// Replicas returns the files in which DataNodes keep a block that holds exactly data.
func (c *Cluster) Replicas(t testing.TB, data []byte) (paths []string) {
	blocks, err := filepath.Glob(filepath.Join(c.dir, "dn*/dfs/data/current/*/current/finalized/*/*/blk_*[0-9]"))
	require.NoError(t, err)
	for _, path := range blocks {
		// Blocks of removed files may vanish meanwhile.
		if contents, err := os.ReadFile(path); err == nil && bytes.Equal(contents, data) {
			paths = append(paths, path)
		}
	}
	return paths
}

// Shell runs "hadoop fs" with args.
func (c *Cluster) Shell(t testing.TB, args ...string) {
	t.Helper()
	run(t, c.java(c.ConfDir, append([]string{"org.apache.hadoop.fs.FsShell"}, args...)...))
}

// Conf returns a copy of the properties for clients.
func (c *Cluster) Conf() map[string]string { return maps.Clone(c.conf) }

// WriteConf makes dir a Hadoop configuration folder with the given properties.
func WriteConf(t testing.TB, dir string, properties map[string]string) {
	t.Helper()
	type property struct {
		Name  string `xml:"name"`
		Value string `xml:"value"`
	}
	var conf struct {
		XMLName    xml.Name   `xml:"configuration"`
		Properties []property `xml:"property"`
	}
	for name, value := range properties {
		conf.Properties = append(conf.Properties, property{name, value})
	}
	text, err := xml.Marshal(conf)
	require.NoError(t, err)
	// Hadoop's built-in HDFS defaults override core-site.xml.
	for _, file := range []string{"core-site.xml", "hdfs-site.xml"} {
		writeFile(t, filepath.Join(dir, file), string(text))
	}
}

// freeAddress picks a port below those that the system gives to outgoing
// connections, so that it stays free until a server has started.
func freeAddress(t testing.TB) string {
	for range 100 {
		listener, err := net.Listen("tcp", fmt.Sprint("127.0.0.1:", 22000+rand.IntN(10000)))
		if err == nil {
			require.NoError(t, listener.Close())
			return listener.Addr().String()
		}
	}
	require.FailNow(t, "no free port")
	return ""
}

func writeFile(t testing.TB, path, text string) {
	t.Helper()
	require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o755))
	require.NoError(t, os.WriteFile(path, []byte(text), 0o600))
}

func run(t testing.TB, cmd *exec.Cmd) {
	t.Helper()
	out, err := cmd.CombinedOutput()
	require.NoError(t, err, "%s\n%s", cmd, out)
}
