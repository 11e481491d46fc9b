package hdfstest

import (
	"fmt"
	"maps"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/internal/testing/testenv"
)

const realmName = "CKPT.TEST"

// A Realm is a running MIT Kerberos KDC.
type Realm struct {
	Config string // the path of its krb5.conf

	sbin string
	dir  string
	env  []string
}

// StartKerberized starts a KDC, a NameNode and a DataNode that accept only
// Kerberos and encrypt both calls and data. The principal "admin" is the
// superuser. CKPT_TEST_KDC names the folder that holds krb5kdc, kdb5_util and
// kadmin.local; kinit must be on the PATH.
func StartKerberized(t testing.TB) (*Cluster, *Realm) {
	_, port, err := net.SplitHostPort(freeAddress(t))
	require.NoError(t, err)
	c := newCluster(t, "hdfs://localhost:"+port)
	realm := startRealm(t)
	keytab := realm.Keytab(t, "admin/localhost", "HTTP/localhost")
	c.env = realm.env
	c.flags = []string{"-Djava.security.krb5.conf=" + realm.Config}
	maps.Copy(c.conf, map[string]string{
		"hadoop.security.authentication":            "kerberos",
		"hadoop.rpc.protection":                     "privacy",
		"dfs.data.transfer.protection":              "privacy",
		"dfs.encrypt.data.transfer.cipher.suites":   "AES/CTR/NoPadding",
		"dfs.block.access.token.enable":             "true",
		"dfs.namenode.kerberos.principal":           "admin/_HOST@" + realmName,
		"dfs.namenode.keytab.file":                  keytab,
		"dfs.datanode.kerberos.principal":           "admin/_HOST@" + realmName,
		"dfs.datanode.keytab.file":                  keytab,
		"dfs.web.authentication.kerberos.principal": "HTTP/localhost@" + realmName,
		"dfs.web.authentication.kerberos.keytab":    keytab,
		"ignore.secure.ports.for.testing":           "true", // or the web UI would need TLS
	})
	c.start(1, 1)
	return c, realm
}

func startRealm(t testing.TB) *Realm {
	r := &Realm{sbin: testenv.Need(t, "CKPT_TEST_KDC"), dir: t.TempDir()}
	r.Config = filepath.Join(r.dir, "krb5.conf")
	r.env = []string{"KRB5_CONFIG=" + r.Config, "KRB5_KDC_PROFILE=" + filepath.Join(r.dir, "kdc.conf"), "KRB5CCNAME=" + r.ticketCache()}
	address := freeAddress(t)
	fill := strings.NewReplacer("$REALM", realmName, "$ADDRESS", address, "$DIR", r.dir).Replace
	writeFile(t, r.Config, fill(`[libdefaults]
default_realm = $REALM
dns_lookup_kdc = false
dns_lookup_realm = false
udp_preference_limit = 1
[realms]
$REALM = {
kdc = $ADDRESS
}
`))
	writeFile(t, filepath.Join(r.dir, "kdc.conf"), fill(`[realms]
$REALM = {
kdc_listen = $ADDRESS
kdc_tcp_listen = $ADDRESS
database_name = $DIR/principals
key_stash_file = $DIR/stash
}
[logging]
default = STDERR
`))
	run(t, r.command(filepath.Join(r.sbin, "kdb5_util"), "create", "-s", "-P", "master"))
	startProcess(t, r.command(filepath.Join(r.sbin, "krb5kdc"), "-n"), filepath.Join(r.dir, "log"))
	require.Eventually(t, func() bool {
		conn, err := net.Dial("tcp", address)
		return err == nil && conn.Close() == nil
	}, time.Minute, 20*time.Millisecond, "the KDC did not start")
	return r
}

// Keytab gives each principal a new key, making it if need be, and returns a
// keytab that holds them all. Older keytabs for them stop working.
func (r *Realm) Keytab(t testing.TB, principals ...string) string {
	t.Helper()
	keytab := filepath.Join(t.TempDir(), "keytab")
	cmd := r.command(filepath.Join(r.sbin, "kadmin.local"))
	var script strings.Builder
	for _, principal := range principals {
		fmt.Fprintf(&script, "addprinc -randkey +requires_preauth %[1]s\nktadd -k \"%[2]s\" %[1]s\n", principal, keytab)
	}
	cmd.Stdin = strings.NewReader(script.String())
	run(t, cmd)
	require.FileExists(t, keytab)
	return keytab
}

// Kinit puts a ticket for principal into the realm's one ticket cache and returns
// the cache's path.
func (r *Realm) Kinit(t testing.TB, principal string, lifetime time.Duration) string {
	t.Helper()
	run(t, r.command("kinit", "-l", fmt.Sprintf("%.0fs", lifetime.Seconds()), "-k", "-t", r.Keytab(t, principal), principal))
	return r.ticketCache()
}

func (r *Realm) ticketCache() string { return filepath.Join(r.dir, "tickets") }

func (r *Realm) command(program string, args ...string) *exec.Cmd {
	cmd := exec.Command(program, args...)
	cmd.Env = append(os.Environ(), r.env...)
	return cmd
}
