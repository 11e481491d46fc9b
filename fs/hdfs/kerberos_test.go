package hdfs

import (
	iofs "io/fs"
	"os"
	"path/filepath"
	"regexp"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/internal/testing/hdfstest"
)

func TestKerberos(t *testing.T) {
	cluster, realm := hdfstest.StartKerberized(t)
	t.Setenv("HADOOP_CONF_DIR", cluster.ConfDir)
	t.Setenv("KRB5_CONFIG", realm.Config)
	t.Setenv("KRB5CCNAME", filepath.Join(t.TempDir(), "none"))
	t.Setenv("KRB5_CLIENT_KTNAME", "")

	admin := open(t, cluster.URL, Options{Keytab: realm.Keytab(t, "admin")})
	require.NoError(t, admin.Mkdir(t.Context(), "shared"))
	require.NoError(t, admin.do(t.Context(), "chmod", "shared", func(s *session, target string) error {
		return s.client.Chmod(target, 0o777)
	}))
	url := cluster.URL + "/shared"

	requireActsAs := func(t *testing.T, f *FS, user string) {
		name, data := filepath.Base(t.Name()), noise(hdfstest.BlockSize+9)
		require.NoError(t, fs.WriteFile(t.Context(), f, name, data))
		requireFile(t, f, name, data)
		require.NoError(t, f.do(t.Context(), "stat", name, func(s *session, target string) error {
			info, err := s.client.Stat(target)
			require.NoError(t, err)
			require.Equal(t, user, info.(interface{ Owner() string }).Owner())
			return nil
		}))
	}
	requireRefused := func(t *testing.T, err error, why string) {
		require.ErrorIs(t, err, iofs.ErrPermission)
		require.ErrorContains(t, err, why)
		require.False(t, fs.IsTransient(err))
	}

	t.Run("Keytab", func(t *testing.T) {
		requireActsAs(t, open(t, url, Options{Keytab: realm.Keytab(t, "other", "trainer"), Principal: "trainer"}), "trainer")
	})
	t.Run("SaveAndLoad", func(t *testing.T) {
		f := open(t, url+"/run", Options{Keytab: realm.Keytab(t, "trainer")})
		require.NoError(t, save(t.Context(), openSaver(t, f), 1))
		requireLoads(t, f, 1)
	})
	t.Run("EncryptingMakesNoGarbage", func(t *testing.T) {
		requireLittleGarbage(t, open(t, url, Options{Keytab: realm.Keytab(t, "trainer")}))
	})
	t.Run("StockConfiguration", func(t *testing.T) {
		t.Setenv("KRB5_CONFIG", stockKrb5Conf(t, realm.Config))
		requireActsAs(t, open(t, url, Options{Keytab: realm.Keytab(t, "trainer")}), "trainer")
	})
	t.Run("KeytabFromEnvironment", func(t *testing.T) {
		t.Setenv("KRB5_CLIENT_KTNAME", "FILE:"+realm.Keytab(t, "job/localhost"))
		requireActsAs(t, open(t, url, Options{}), "job")
	})
	t.Run("OutdatedKeytab", func(t *testing.T) {
		outdated := realm.Keytab(t, "trainer")
		realm.Keytab(t, "trainer")
		_, err := Open(t.Context(), url, Options{Keytab: outdated})
		requireRefused(t, err, outdated)
	})
	t.Run("TicketCacheIsReread", func(t *testing.T) {
		const lifetime = 5 * time.Second
		t.Setenv("KRB5CCNAME", "FILE:"+realm.Kinit(t, "trainer", lifetime))
		f := open(t, url, Options{})
		time.Sleep(max(lifetime, idleTime) + time.Second) // the ticket ends, and the connection made with it
		_, err := f.List(t.Context(), ".")
		requireRefused(t, err, "kinit")

		realm.Kinit(t, "trainer", time.Hour)
		requireActsAs(t, f, "trainer")
	})
	t.Run("UnreachableKDC", func(t *testing.T) {
		conf, err := os.ReadFile(realm.Config)
		require.NoError(t, err)
		broken := filepath.Join(t.TempDir(), "krb5.conf")
		conf = regexp.MustCompile(`127.0.0.1:\d+`).ReplaceAll(conf, []byte(closedAddress(t)))
		require.NoError(t, os.WriteFile(broken, conf, 0o600))
		t.Setenv("KRB5_CONFIG", broken)
		_, err = Open(t.Context(), url, Options{Keytab: realm.Keytab(t, "trainer")})
		requireOutage(t, err)
	})
	t.Run("NotConfigured", func(t *testing.T) {
		for range 50 { // the refusal races with the hang-up that follows it
			_, err := Open(t.Context(), url, Options{ConfDir: confDir(t)})
			require.ErrorContains(t, err, "Kerberos")
		}
	})
}
